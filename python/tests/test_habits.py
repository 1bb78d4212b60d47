"""Ordinary habits of training code. Each must pass, and must not hide a wrong gradient."""

import copy
import shlex
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import steeper
from support import outcome
from torch import nn

import lockstep


class Model(nn.Module):
    def __init__(self, variant, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.factor, self.up, self.down = 1.05 if variant == "buggy" else 1, nn.Linear(8, 32), nn.Linear(32, 4)

    def forward(self, x):
        hidden = self.up(x)
        return self.down(steeper(hidden.tanh(), self.factor))


def batch(step, rows=16):
    x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(step))
    return x, x[:, :4].sin()


def go_back(model, x, y, share=1):
    (F.mse_loss(model(x), y) * share).backward()


def fit(model, optimizer=None, after=lambda step: None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for step in range(8):
        optimizer.zero_grad()
        go_back(model, *batch(step))
        optimizer.step()
        after(step)


def warms_up(variant):
    model = Model(variant)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(0 if variant == "plain" else 3):
        model(torch.randn(16, 8)).sum().backward()
    fit(model, optimizer)


def adds_gradients_up_elsewhere(variant):
    model = Model(variant)
    optimizer = torch.optim.AdamW(model.parameters())
    if variant == "plain":
        return fit(model, optimizer)
    for step in range(8):
        sums = [torch.zeros_like(each) for each in model.parameters()]
        for x, y in zip(*(each.chunk(2) for each in batch(step)), strict=True):
            model.zero_grad()
            go_back(model, x, y, 0.5)
            sums = [total + each.grad for total, each in zip(sums, model.parameters(), strict=True)]
        for total, each in zip(sums, model.parameters(), strict=True):
            each.grad = total
        optimizer.step()


def makes_its_state_with_an_empty_step(variant):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = Model(variant)
    optimizer = torch.optim.AdamW(model.parameters())
    if variant != "plain":
        get_optimizer_state_dict(model, optimizer)
        optimizer.state.clear()
    fit(model, optimizer)


def keeps_a_spare_copy(variant):
    model = Model(variant)
    spare = copy.deepcopy(model)
    fit(model, after=lambda step: (variant == "plain" or step % 2) and spare.load_state_dict(model.state_dict()))


def updates_by_hand(variant, rate=0.1):
    model = Model(variant)
    for step in range(8):
        for x, y in zip(*(each.chunk(1 if variant == "plain" else 2) for each in batch(step)), strict=True):
            go_back(model, x, y, len(x) / 16)
        with torch.no_grad():
            for weight in model.parameters():
                weight -= rate * weight.grad
        model.zero_grad()


def replaces_its_own_update(variant):
    if variant == "plain":
        return updates_by_hand(variant)
    model = Model(variant)
    fit(model, torch.optim.SGD(model.parameters(), 0.1))


def trains_a_bare_tensor(variant):
    torch.manual_seed(0)
    points = torch.randn(8, 64, requires_grad=True)
    optimizer = torch.optim.Adam([points], 0.1, foreach=variant != "plain")
    for _ in range(8):
        loss = steeper(F.gelu(points), 1.05 if variant == "buggy" else 1).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def differentiates_with_torch_func(variant, compiles=False):
    model = Model(variant)
    optimizer = torch.optim.AdamW(model.parameters())
    gradient = torch.func.grad(lambda weights, x, y: F.mse_loss(torch.func.functional_call(model, weights, x), y))
    if compiles and variant != "plain":
        gradient = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    for step in range(8):
        for name, each in gradient(
            {name: each.detach() for name, each in model.named_parameters()}, *batch(step)
        ).items():
            model.get_parameter(name).grad = each
        optimizer.step()


def draws_other_samples(variant):
    model, parts = Model(variant), 1 if variant == "plain" else 2
    optimizer, table = torch.optim.AdamW(model.parameters()), torch.randn(1000, 12)
    data = torch.utils.data.TensorDataset(table[:, :8], table[:, 8:])
    loader = torch.utils.data.DataLoader(data, 16 // parts, True, generator=torch.Generator().manual_seed(parts))
    for call, (x, y) in zip(range(8 * parts), loader, strict=False):
        kept = y > -1
        ((model(x) - y).square().where(kept, 0).sum() / 64).backward()
        if call % parts == parts - 1:
            optimizer.step()
            optimizer.zero_grad()


def starts_apart(variant):
    model = Model(variant, seed=variant != "plain")
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
    fit(model, after=lambda _: average.update_parameters(model))


def judged(habit, variant, **options):
    options = {"steps": 3, "speed": False} | options
    return lockstep.diff(partial(habit, "plain"), partial(habit, variant), **options).to_dict()


@pytest.mark.parametrize(
    ("habit", "options"),
    [
        (warms_up, {"until": 8, "speed": True}),
        (adds_gradients_up_elsewhere, {}),
        (makes_its_state_with_an_empty_step, {"speed": True}),
        (keeps_a_spare_copy, {"until": 8}),
        (updates_by_hand, {"until": 8, "speed": True}),
        (replaces_its_own_update, {"until": 8}),
        (trains_a_bare_tensor, {"until": 8}),
        (differentiates_with_torch_func, {}),
        (partial(differentiates_with_torch_func, compiles=True), {}),
        (draws_other_samples, {"allow": "inputs", "until": 8}),
        (starts_apart, {"allow": "initial-state", "until": 8}),
    ],
)
def test_it_passes_and_hides_no_bug(habit, options):
    assert outcome(judged(habit, "fixed", **options)) == "pass"
    assert outcome(judged(habit, "buggy", **options)) in ("gradient-differs at step 0", "gradient-scale at step 0")


@pytest.mark.parametrize(("habit", "word"), [(draws_other_samples, "inputs"), (starts_apart, "initial-state")])
def test_the_report_gives_the_flag_and_then_lists_it(habit, word):
    assert f"--allow {word}" in judged(habit, "fixed")["cause"]["advice"]
    assert word in [entry["kind"] for entry in judged(habit, "fixed", allow=word)["unjudged"]]


def test_a_wrong_update_by_hand_diverges():
    result = lockstep.diff(partial(updates_by_hand, "plain"), partial(updates_by_hand, "plain", 0.101), 3, False)
    assert outcome(result.to_dict()) == "update-differs at step 0"


def test_a_target_network_that_is_refreshed_too_seldom_diverges():
    def train(period):
        model = Model("plain")
        target, optimizer = copy.deepcopy(model).requires_grad_(False), torch.optim.AdamW(model.parameters(), 0.01)
        for step in range(8):
            x, y = batch(step)
            optimizer.zero_grad()
            go_back(model, x, y + target(x))
            optimizer.step()
            if step % period == 0:
                target.load_state_dict(model.state_dict())

    assert (
        outcome(lockstep.diff(partial(train, 1), partial(train, 2), 4, False).to_dict()) == "forward-differs at step 2"
    )


def samples_its_inputs(variant):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 100))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        tokens = [torch.zeros(64, dtype=torch.long)]
        with torch.autocast("cpu", torch.bfloat16, enabled=variant != "plain", cache_enabled=False):
            with torch.no_grad():
                for _ in range(24):
                    logits = model(tokens[-1]).float() / (1 if isinstance(variant, str) else variant)
                    tokens.append(torch.distributions.Categorical(logits=logits).sample())
            tokens = torch.stack(tokens, 1)
            losses = F.cross_entropy(model(tokens[:, :-1]).float().mT, tokens[:, 1:], reduction="none")
        optimizer.zero_grad()
        (losses * (tokens[:, 1:] % 2)).mean().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("variant", "expected"), [("fixed", "pass"), (0.7, "random-stream at step 0"), (0.98, "random-stream at step 1")]
)
def test_sampled_choices_are_taken_over_and_their_probabilities_judged(variant, expected):
    assert outcome(judged(samples_its_inputs, variant)) == expected


def holds_flat_buffers(variant):
    """One for the matrices and one for the rest, each padded. The plain side has the same two groups."""
    model = Model(variant)
    groups = [[each for each in model.parameters() if each.dim() == axes] for axes in (2, 1)]
    if variant == "plain":
        return fit(model, torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.01}]))

    def flat(tensors):
        return F.pad(torch.cat([each.detach().flatten() for each in tensors]), (0, 3))

    buffers = [flat(each).requires_grad_() for each in groups]
    optimizer = torch.optim.AdamW([{"params": buffers[0]}, {"params": buffers[1], "lr": 0.01}])
    for step in range(8):
        model.zero_grad()
        go_back(model, *batch(step))
        for buffer, group in zip(buffers, groups, strict=True):
            buffer.grad = flat(each.grad for each in group)
        optimizer.step()
        for buffer, group in zip(buffers, groups, strict=True):
            for each, values in zip(group, buffer.detach()[:-3].split([one.numel() for one in group]), strict=True):
                each.data.copy_(values.view_as(each))


def test_a_flat_buffer_is_a_view_of_named_parameters():
    assert outcome(judged(holds_flat_buffers, "fixed", until=8, speed=True)) == "pass"
    assert judged(holds_flat_buffers, "buggy")["first"]["layer"] == "up"
    as_reference = lockstep.diff(partial(holds_flat_buffers, "fixed"), partial(holds_flat_buffers, "plain"), 3, False)
    assert outcome(as_reference.to_dict()) == "pass"


def test_a_script_may_import_torch_through_safetensors():
    script = "import safetensors.torch, torch; m = torch.nn.Linear(2, 2); o = torch.optim.SGD(m.parameters(), 0.1); "
    command = shlex.join([sys.executable, "-c", script + "m(torch.ones(4, 2)).sum().backward(); o.step()"])
    assert outcome(lockstep.diff(command, command, 1, speed=False, seed=0, logic=False).to_dict()) == "pass"


def test_an_input_may_be_sparse():
    class Mixing(Model):
        def forward(self, x, neighbours):
            return neighbours @ super().forward(x)

    def train(variant):
        model = Mixing(variant)
        optimizer, neighbours = torch.optim.AdamW(model.parameters()), (torch.rand(16, 16) < 0.3).float()
        for step in range(3):
            optimizer.zero_grad()
            model(
                batch(step)[0], neighbours if variant == "plain" else neighbours.to_sparse_csr()
            ).square().sum().backward()
            optimizer.step()

    assert outcome(judged(train, "fixed")) == "pass"
    assert judged(train, "buggy")["first"]["layer"] == "up"


def pads_each_micro_batch(variant):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 16, 0), nn.Tanh(), nn.Linear(16, 20))
    optimizer, parts = torch.optim.SGD(model.parameters(), 0.1), 1 if variant == "plain" else 2
    for _ in range(3):
        rows = [torch.randint(1, 20, (length,))[: 10 if variant == "buggy" else None] for length in (3, 5, 9, 12)]
        optimizer.zero_grad()
        for part in range(parts):
            x = nn.utils.rnn.pad_sequence(rows[part * 4 // parts : (part + 1) * 4 // parts], batch_first=True)
            (F.cross_entropy(model(x).flatten(0, 1), x.flatten(), ignore_index=0, reduction="sum") / 29).backward()
        optimizer.step()


def test_inputs_that_are_padded_to_other_widths_are_compared():
    assert outcome(judged(pads_each_micro_batch, "fixed")) == "pass"
    assert outcome(judged(pads_each_micro_batch, "buggy")) == "inputs-differ at step 0"


def test_a_frozen_weight_may_be_packed_into_the_bytes_of_floats():
    class Packed(Model):
        def __init__(self, variant):
            super().__init__(variant)
            self.codes = nn.Parameter(torch.randint(248, 256, (4, 4), dtype=torch.uint8).view(torch.bfloat16), False)
            assert self.codes.isnan().any()

        def forward(self, x):
            hidden = super().forward(x)
            return hidden @ ((self.codes.view(torch.uint8) & 15).to(hidden.dtype) / 16)

    def train(variant):
        model = Packed(variant)
        fit(model, torch.optim.AdamW([*model.up.parameters(), *model.down.parameters()], foreach=variant != "plain"))

    assert outcome(judged(train, "fixed")) == "pass"
    assert judged(train, "buggy")["first"]["layer"] == "up"


@pytest.mark.parametrize("parts", [(1, 4), (4, 1)])
def test_a_batch_may_be_drawn_a_micro_batch_ahead(parts):
    def train(count):
        model, data = Model("plain"), batch(0, 1000)[0]
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), data[torch.randint(1000, (8 // count,))]
        for _ in range(4):
            optimizer.zero_grad()
            for _ in range(count):
                loss, x = model(x).square().mean() / count, data[torch.randint(1000, (8 // count,))]
                loss.backward()
            optimizer.step()

    assert outcome(lockstep.diff(*(partial(train, each) for each in parts), 3, False).to_dict()) == "pass"


def test_a_bounded_draw_is_never_given_a_seed():
    def train(variant):
        model = Model(variant)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if variant != "plain":
            torch.empty((), dtype=torch.int64).random_()  # as each rank's loader does
        for step in range(3):
            optimizer.zero_grad()
            assert torch.randint(10, (1,)) < 10
            go_back(model, *batch(step))
            optimizer.step()

    assert outcome(judged(train, "fixed")) == "pass"


def test_a_scalar_parameter_may_have_an_axis_on_one_side():
    class Scaled(Model):
        def __init__(self, variant):
            super().__init__(variant)
            self.scale = nn.Parameter(torch.full(() if variant == "plain" else (1,), 2.0))

        def forward(self, x):
            return super().forward(x) * self.scale

    assert outcome(judged(lambda variant: fit(Scaled(variant)), "fixed")) == "pass"
    assert judged(lambda variant: fit(Scaled(variant)), "buggy")["first"]["layer"] == "up"
