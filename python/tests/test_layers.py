"""Judging layer by layer, through the runner."""

from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from libraries import Images, Text, channels_last, language_model
from loops import without_cuts
from reruns import rerun
from support import OPTIMIZERS, Training, outcome, unjudged
from torch import nn
from torchvision.models import shufflenet_v2_x0_5

BFLOAT16 = {"autocast": torch.bfloat16}


def place(result):
    return outcome(result), result["first"].get("layer")


def only_in_16_bits(change, tensor):
    return change(tensor) if tensor.dtype == torch.bfloat16 else tensor


def spoil_gradient(layer, change):
    def wrap(model):
        def hook(module, inputs, output):
            output = output.clone()
            output.register_hook(partial(only_in_16_bits, change))
            return output

        model.get_submodule(layer).register_forward_hook(hook)
        return model

    return wrap


def llama(**changes):
    plain = Text(partial(language_model, "llama"), "adamw", steps=2, batch=4)
    return plain, replace(plain, model=partial(language_model, "llama", "sdpa"), **BFLOAT16, **changes)


@pytest.mark.parametrize(("model", "changes", "sharpness"), [("llama", BFLOAT16, 0.03), ("mixtral", {}, 1e-4)])
def test_fused_attention_in_micro_batches_passes_sharply(model, changes, sharpness):
    plain = Text(partial(language_model, model), "adamw", steps=2, batch=4)
    fast = replace(plain, model=partial(language_model, model, "sdpa"), micro_batches=2, **changes)
    result = rerun(plain, fast)
    assert outcome(result) == "pass"
    assert result["working_resolution"] <= sharpness


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda g: g + 0.05 * g.roll(1, -1), "gradient-differs"), (lambda g: g * 1.005, "gradient-scale")],
    ids=["direction", "scale"],
)
def test_a_small_error_in_the_gradient_of_the_queries_is_located(change, cause):
    layer = "model.layers.1.self_attn.q_proj"
    assert place(rerun(*llama(wrap=spoil_gradient(layer, change)))) == (f"{cause} at step 0", layer)


def test_fused_attention_may_magnify_its_rounding_by_a_large_mean_of_the_keys():
    def shift(model):
        for layer in model.model.decoder.layers:
            nn.init.normal_(layer.self_attn.k_proj.bias, std=0.3)
            nn.init.normal_(layer.self_attn.v_proj.bias, std=0.3)
        return model

    plain = Text(partial(language_model, "opt"), "sgd", steps=1, batch=4, wrap=shift)
    result = rerun(plain, replace(plain, model=partial(language_model, "opt", "sdpa"), **BFLOAT16))
    assert (outcome(result), result["working_resolution"] <= 0.1) == ("pass", True)


def test_values_that_are_2_percent_too_large_are_located():
    def wrap(model):
        projection = model.model.layers[1].self_attn.v_proj
        projection.register_forward_hook(lambda _, __, output: only_in_16_bits(lambda y: y * 1.02, output))
        return model

    result = rerun(*llama(wrap=wrap))
    assert place(result) == ("forward-differs at step 0", "model.layers.1.self_attn.v_proj")


class Tied(nn.Module):
    """A faint branch, and a head that shares the weight of the first layer."""

    def __init__(self):
        super().__init__()
        self.first, self.branch, self.head = (nn.Linear(64, 64, bias=False) for _ in range(3))
        self.head.weight = self.first.weight

    def forward(self, x):
        x = self.first(x)
        return self.head(x + 0.02 * self.branch(x))[:, :4]


@pytest.mark.parametrize("layer", ["branch", "head"])
def test_an_error_at_the_end_of_a_module_is_its_own(layer):
    def wrap(model):
        spoil = partial(only_in_16_bits, lambda y: y + 0.05 * y.roll(1, -1))
        model.get_submodule(layer).register_forward_hook(lambda _, __, output: spoil(output))
        return model

    plain = Training(Tied, steps=1)
    assert place(rerun(plain, replace(plain, wrap=wrap, **BFLOAT16))) == ("forward-differs at step 0", layer)


def test_a_hook_on_what_a_module_returns_is_its_own_though_a_layer_follows_at_once():
    plain = Training(lambda: nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 4)), steps=1)
    fast = replace(plain, wrap=spoil_gradient("1", lambda g: g + 0.05 * g.roll(1, -1)), **BFLOAT16)
    assert place(rerun(plain, fast)) == ("gradient-differs at step 0", "1")


def test_batch_norm_in_micro_batches_passes_sharply_with_running_means_near_zero():
    plain = Images(partial(shufflenet_v2_x0_5, num_classes=4), "sgd", steps=1, batch=16)
    result = rerun(plain, replace(plain, wrap=channels_last, micro_batches=2, **BFLOAT16))
    assert outcome(result) == "pass"
    assert result["working_resolution"] <= 0.1


class Scaled(nn.Module):
    """With `reordered`, a factor stands before a layer that it otherwise follows."""

    def __init__(self, leak=0):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(64, 32), nn.Linear(32, 32, bias=False), nn.Linear(32, 4)
        self.leak = leak

    def forward(self, x):
        x = self.first(x).tanh()
        given = only_in_16_bits(lambda each: each + self.leak * each.roll(1, 1), x)
        return self.last(x + (self.middle(given * 0.8) if self.reordered else self.middle(given) * 0.8))


def test_a_factor_that_moves_across_a_layer_is_no_divergence():
    plain = Training(Scaled, steps=2)
    result = rerun(plain, replace(plain, reordered=True, **BFLOAT16))
    assert outcome(result) == "pass"
    assert unjudged(result, "cuts") == ["middle"]


def test_a_wrong_input_beside_a_skip_connection_is_not_taken_for_that():
    plain = Training(Scaled, steps=2)
    result = rerun(plain, replace(plain, model=partial(Scaled, 0.06), **BFLOAT16))
    assert place(result) == ("forward-differs at step 0", "middle")


class Towers(nn.Module):
    """With `reordered`, the two halves of an input go through the shared layers in the other order."""

    def __init__(self):
        super().__init__()
        self.tower, self.last = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 16)), nn.Linear(32, 4)

    def forward(self, x):
        order = -1 if self.reordered else 1
        return self.last(torch.cat([self.tower(half.tanh()) for half in x.chunk(2, 1)[::order]][::order], 1))


def test_a_shared_layer_may_be_called_in_another_order():
    plain = Training(Towers, steps=2)
    assert outcome(rerun(plain, replace(plain, reordered=True))) == "pass"


class Padded(nn.Module):
    """With `reordered`, it does not compute the last two of the eight positions, which the loss ignores."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        hidden = self.first(x.unflatten(1, (8, 8))).tanh()
        return self.last(F.pad(hidden[:, :6], (0, 0, 0, 2)) if self.reordered else hidden)[:, :6].mean(1)


def test_padded_positions_may_differ():
    plain = Training(Padded, steps=2)
    result = rerun(plain, replace(plain, reordered=True, micro_batches=2))
    assert outcome(result) == "pass"
    assert unjudged(result, "unused") == ["last"]


@dataclass
class Opposites(Training):
    """In the gradient of the last bias, the second half of a batch nearly undoes the first."""

    def data(self, generator):
        targets = torch.randn(self.batch, 40, generator=generator)
        return super().data(generator)[0], (targets - 0.99 * targets.mean(0)).to(self.dtype)

    def loss(self, model, x, y):
        return (model(x) * y).mean()


def test_micro_batches_whose_gradients_cancel_raise_no_alarm():
    plain = Opposites(lambda: nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 40)), "sgd", steps=1)
    assert outcome(rerun(plain, replace(plain, micro_batches=2, **BFLOAT16))) == "pass"


@pytest.mark.parametrize(("rate", "expected"), [(1e-2, "pass"), (1e-5, "no-update at step 0")])
def test_an_update_that_rounds_away_in_bfloat16_is_found(monkeypatch, rate, expected):
    monkeypatch.setitem(OPTIMIZERS, "adam", lambda parameters: torch.optim.Adam(parameters, rate))
    plain = Training("tanh", steps=2)
    assert outcome(rerun(plain, replace(plain, dtype=torch.bfloat16))) == expected


def test_a_tolerance_in_a_layer_does_not_excuse_an_update(monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "adam", lambda parameters: torch.optim.Adam(parameters, 1e-5))
    plain = Training("tanh", steps=2)
    flags = ["--tolerance", "*", "cut/*", "0.05", "a rough kernel"]
    assert outcome(rerun(plain, replace(plain, dtype=torch.bfloat16), flags=flags)) == "no-update at step 0"


class Residual(nn.Sequential):
    def forward(self, x):
        return x + 0.1 * super().forward((x * 10).sin())


@dataclass
class Denoising(Training):
    def data(self, generator):
        x = torch.randn(self.batch, 64, generator=generator)
        return x.to(self.dtype), (x + 0.1 * torch.randn(x.shape, generator=generator)).to(self.dtype)

    def loss(self, model, x, y):
        return F.l1_loss(model(x), y)


def test_a_cast_model_rounds_its_data_too():
    plain = Denoising(lambda: Residual(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 64)), "adamw", steps=2)
    result = rerun(plain, replace(plain, dtype=torch.bfloat16))
    assert (outcome(result), result["checks"][-1]["verdict"]) == ("pass", "equivalent")


class Recurrent(nn.Module):
    """With `reordered`, it stops after the positions that count, and so has another last state, which it drops."""

    def __init__(self):
        super().__init__()
        self.cell, self.last = nn.GRU(8, 16, batch_first=True), nn.Linear(16, 4)

    def forward(self, x):
        x = x.unflatten(1, (8, 8))
        return self.last(self.cell(x[:, :6] if self.reordered else x)[0][:, :6].mean(1))


def test_a_result_that_is_dropped_may_differ():
    plain = Training(Recurrent, steps=2)
    assert outcome(rerun(plain, replace(plain, reordered=True))) == "pass"


def test_a_model_without_cuts_is_held_to_plain_code_that_rounds_alike():
    plain = Training("relu", steps=2)
    fast = replace(plain, wrap=without_cuts, **BFLOAT16)
    result = rerun(plain, fast, max_resolution=0.1)
    assert (outcome(result), unjudged(result, "cuts")) == ("pass", ["layers.0", "layers.2", "layers.4"])
    assert "grad/layers.0.weight" in unjudged(result, "noisy")

    def tilt(step, model, optimizer):
        gradient = model.layers[0].weight.grad
        gradient += 0.03 * gradient.roll(1, 0) * (gradient.dtype == torch.float32)

    assert unjudged(rerun(plain, replace(fast, fault=tilt), max_resolution=0.1), "coarse") == ["grad/layers.0.weight"]


class FrozenAttention(nn.Module):
    """Its scores are large, so that their rounding shows, and have no gradient."""

    def __init__(self):
        super().__init__()
        self.qkv, self.last = nn.Linear(8, 48).requires_grad_(False), nn.Linear(16, 4)

    def forward(self, x):
        query, key, value = self.qkv(x.unflatten(1, (8, 8))).chunk(3, -1)
        return self.last((query @ key.mT + 20).softmax(-1) @ value).mean(1)


def test_frozen_layers_round_in_the_run_that_doubts_the_own_error_too():
    plain = Training(FrozenAttention, steps=2)
    assert outcome(rerun(plain, replace(plain, autocast=torch.bfloat16))) == "pass"


class CastBeforeNorm(nn.Module):
    """In float32 the cast returns the tensor itself, which the residual takes too."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.inner, self.last = (
            nn.Linear(64, 32),
            nn.LayerNorm(32),
            nn.Linear(32, 32),
            nn.Linear(32, 4),
        )

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = x + self.inner(self.norm(x.float()))
        return self.last(x)


def test_a_cast_does_not_split_a_gradient():
    plain = Training(CastBeforeNorm, steps=2)
    result = rerun(plain, replace(plain, autocast=torch.bfloat16))
    assert outcome(result) == "pass"
    assert "cuts" not in [entry["kind"] for entry in result["unjudged"]]


class Routed(nn.Module):
    """Its odds tie in 16 bits, so that the reference flips some routes too."""

    leak = 0

    def __init__(self):
        super().__init__()
        self.router, self.last = nn.Linear(64, 4), nn.Linear(32, 4)
        self.experts = nn.ModuleList(nn.Linear(64, 32) for _ in range(4))

    def forward(self, x):
        odds, chosen = (self.router(x) / 4).softmax(-1).topk(2)
        gates = odds.new_zeros(len(x), 4).scatter(1, chosen, odds)
        y = sum(gates[:, [index]] * expert(x) for index, expert in enumerate(self.experts))
        return self.last(y + self.leak * y.roll(1, -1) if y.dtype == torch.bfloat16 else y)


@pytest.mark.parametrize(("leak", "expected"), [(0, "pass"), (0.05, "forward-differs at step 0")])
def test_flips_in_the_reference_excuse_no_other_rows(monkeypatch, leak, expected):
    monkeypatch.setattr(Routed, "leak", leak)
    plain = Training(Routed, steps=2, batch=512)
    assert outcome(rerun(plain, replace(plain, autocast=torch.bfloat16))) == expected
