"""The kinds of training that `diff` judges without being told anything about them."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from loops import Loop, adamw, judged, mlp, regression
from support import outcome
from torch import nn

import lockstep


def test_clipping_does_not_hide_the_factor():
    result = judged(Loop(clip=0.01), loss=lambda model, x: (loss := regression(model, x)) / 2 + loss.detach() / 2)
    assert outcome(result) == "gradient-scale at step 0"
    assert "0.5 " in json.dumps(result["cause"]["evidence"])


@pytest.mark.parametrize(("decay", "expected"), [(0.9, "pass"), (0.91, "stale-state at step 0")])
def test_a_moving_average_is_found_without_being_named(decay, expected):
    assert outcome(judged(Loop(decay=0.9), parts=2, decay=decay)) == expected


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="it came with torch 2.9")
@pytest.mark.parametrize(("iterations", "expected"), [(5, "pass"), (4, "update-differs at step 0")])
def test_muon_beside_adamw(iterations, expected):
    def optimizers(iterations):
        return lambda model: [
            torch.optim.Muon([each for each in model.parameters() if each.dim() == 2], 0.02, ns_steps=iterations),
            torch.optim.AdamW([each for each in model.parameters() if each.dim() == 1], 1e-3),
        ]

    assert outcome(judged(Loop(optimizers=optimizers(5)), parts=2, optimizers=optimizers(iterations))) == expected


@pytest.mark.parametrize(("spread", "expected"), [(1, "pass"), (1.1, "inputs-differ at step 0")])
def test_noise_outside_the_model_is_joined_over_micro_batches(spread, expected):
    def denoising(spread):
        def loss(model, x):
            noise = torch.empty_like(x).normal_(0, spread)
            return F.mse_loss(model(x.lerp(noise, torch.rand(len(x), 1))), noise[:, :4])

        return loss

    plain = Loop(lambda: mlp(nn.Dropout(0.2)), loss=denoising(1))
    assert outcome(judged(plain, parts=4, loss=denoising(spread))) == expected


@pytest.mark.parametrize(("activation", "expected"), [(torch.tanh, "pass"), (torch.sin, "forward-differs at step 0")])
def test_a_model_with_dropout_stays_one_compiled_graph(activation, expected):
    def backend(graph, inputs):
        for node in graph.graph.nodes:
            node.target = activation if node.target is torch.tanh else node.target
        graph.recompile()
        return graph.forward

    plain = Loop(lambda: mlp(nn.Dropout(0.2)))
    assert outcome(judged(plain, wrap=lambda model: torch.compile(model, fullgraph=True, backend=backend))) == expected


@pytest.mark.parametrize(("decay", "expected"), [(0.9, "pass"), (0.8, "stale-state at step 0")])
def test_an_average_that_outlives_its_run_is_not_taken_for_the_next_one(decay, expected):
    kept = []

    class EMAModel:
        def __init__(self, model):
            self.shadow_params = [each.detach().clone() for each in model.parameters()]

    def train(decay):
        torch.manual_seed(0)
        model = mlp()
        kept.append(average := EMAModel(model))
        optimizer = adamw(model)[0]
        for x in torch.randn(3, 16, 8):
            optimizer.zero_grad()
            regression(model, x).backward()
            optimizer.step()
            torch._foreach_lerp_(average.shadow_params, [each.detach() for each in model.parameters()], 1 - decay)

    assert outcome(lockstep.diff(lambda: train(0.9), lambda: train(decay), 3, False).to_dict()) == expected


@pytest.mark.parametrize(("decay", "expected"), [(0.9, "pass"), (0.8, "stale-state at step 0")])
def test_an_average_is_told_from_a_spare_copy_by_how_it_moves(decay, expected):
    kept = []
    plain = Loop(decay=0.9, wrap=lambda model: kept.append(copy.deepcopy(model)) or model)
    assert outcome(judged(plain, parts=2, decay=decay)) == expected


class FlatSgd(torch.optim.Optimizer):
    def __init__(self, model, momentum, slot):
        super().__init__(model.parameters(), {"lr": 0.1})
        self.momentum, self.slot, self.velocity = momentum, slot, 0

    @torch.no_grad()
    def step(self):
        held = self.param_groups[0]["params"]
        self.velocity = self.momentum * self.velocity + torch.cat([each.grad.flatten() for each in held])
        for each, part in zip(held, self.velocity.split([each.numel() for each in held]), strict=True):
            each.sub_(part.view_as(each), alpha=0.1)
            if self.slot:
                self.state[each][self.slot] = part.view_as(each)


@pytest.mark.parametrize(
    ("momentum", "slot", "verdict"), [(0.9, None, "pass"), (0.9, "velocity", "pass"), (0.89, None, "at step 1")]
)
def test_an_own_optimizer_is_judged_by_its_updates(momentum, slot, verdict):
    plain = Loop(optimizers=lambda model: [torch.optim.SGD(model.parameters(), 0.1, 0.9)])
    assert outcome(judged(plain, optimizers=lambda model: [FlatSgd(model, momentum, slot)])).endswith(verdict)


@pytest.mark.parametrize(
    ("width", "rate", "expected"), [(32, 1e-2, "pass"), (32, 1e-5, "inconclusive"), (4096, 1e-5, "no-update at step 0")]
)
def test_weights_in_bfloat16_are_held_to_float32(width, rate, expected):
    def net():
        return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 4))

    def loss(model, x):
        return F.mse_loss(model(x.to(model[0].weight.dtype)).float(), x[:, :4].sin())

    plain = Loop(net, lambda model: [torch.optim.AdamW(model.parameters(), rate)], loss)
    assert outcome(judged(plain, model=lambda: net().bfloat16())).startswith(expected)


@pytest.mark.parametrize(("weight", "expected"), [(1, "pass"), (1.1, "diverged")])
def test_one_call_of_a_discriminator_does_the_work_of_two(weight, expected):
    def train(joined, weight):
        torch.manual_seed(0)
        gan = nn.ModuleDict({"maker": nn.Linear(8, 8), "critic": mlp()})
        makers, critics = (torch.optim.Adam(part.parameters(), 1e-2) for part in gan.values())
        for real, noise in torch.randn(3, 2, 16, 8):
            fake = gan.maker(noise)
            both = [real, fake.detach()]
            scores = gan.critic(torch.cat(both)).chunk(2) if joined else [gan.critic(each) for each in both]
            critics.zero_grad()
            (F.softplus(-scores[0]).mean() + weight * F.softplus(scores[1]).mean()).backward()
            critics.step()
            makers.zero_grad()
            F.softplus(-gan.critic(fake)).mean().backward()
            makers.step()

    result = lockstep.diff(lambda: train(False, 1), lambda: train(True, weight), 3, False)
    assert expected in (outcome(result.to_dict()), result.verdict)


@pytest.mark.parametrize(("rounded", "error", "layer"), [(False, 0, None), (True, 0, None), (False, 0.05, "2")])
def test_master_weights_are_judged_layer_by_layer(rounded, error, layer):
    def train(narrow):
        torch.manual_seed(0)
        model = mlp(nn.Linear(32, 32), nn.LayerNorm(32))
        masters = list(model.parameters())
        if narrow:
            masters = [each.detach().bfloat16().float() if rounded else each.detach().clone() for each in masters]
        optimizer = torch.optim.AdamW(masters, 1e-4)
        if narrow:
            model.bfloat16()[2].register_forward_hook(
                lambda _, __, out: out + error * out.roll(1, 1).detach() * (out.dtype == torch.bfloat16)
            )
        for x in torch.randn(3, 64, 8):
            model.zero_grad()
            F.mse_loss(model(x.bfloat16() if narrow else x).float(), x[:, :4].sin()).backward()
            pairs = list(zip(masters, model.parameters(), strict=True)) if narrow else []
            for master, each in pairs:
                master.grad = each.grad.float()
            optimizer.step()
            for master, each in pairs:
                each.detach().copy_(master)

    result = lockstep.diff(lambda: train(False), lambda: train(True), 3, False, max_resolution=0.05).to_dict()
    assert (result["verdict"], result.get("first", {}).get("layer")) == ("diverged" if error else "equivalent", layer)


def sgd_steps(model, loss, after=lambda: None, before=lambda: None, trained=None):
    optimizer = torch.optim.SGD(trained or model.parameters(), 0.1)
    for x in torch.randn(4, 16, 8, generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        loss(x).backward()
        before()
        optimizer.step()
        after()


def outcome_of(train, plain, fast):
    def seeded(variant):
        torch.manual_seed(0)
        train(variant)

    return outcome(lockstep.diff(lambda: seeded(plain), lambda: seeded(fast), 3, False).to_dict())


def test_master_weights_that_are_never_copied_back():
    def train(narrow):
        model = mlp()
        masters = [each.detach().clone() for each in model.parameters()] if narrow else list(model.parameters())
        model.to(torch.bfloat16 if narrow else torch.float32)

        def hand_over():
            for master, each in zip(masters, model.parameters(), strict=True):
                master.grad, each.grad = each.grad.float(), None if narrow else each.grad

        sgd_steps(model, lambda x: regression(model, x.to(model[0].bias.dtype)), before=hand_over, trained=masters)

    assert outcome_of(train, False, True) == "stale-state at step 1"


@pytest.mark.parametrize(("how", "expected"), [("slices", "pass"), ("eval", "random-stream at step 0")])
def test_a_model_with_dropout_is_called_piece_by_piece(how, expected):
    def train(how):
        model = nn.Sequential(nn.Linear(8, 4), nn.Dropout(0.3), nn.Linear(4, 4)).train(how != "eval")
        call = model if how == "whole" else lambda x: model[2](model[1](model[0](x)))
        sgd_steps(model, lambda x: regression(call, x))

    assert outcome_of(train, "whole", how) == expected


@pytest.mark.parametrize("how", ["autocast", "cast"])
@pytest.mark.parametrize("place", ["teacher", "backbone"])
def test_16_bits_without_gradients_count_as_the_format(place, how):
    def train(how):
        model, frozen = mlp(), nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).requires_grad_(False)
        whole = nn.ModuleList([frozen, model]) if place == "backbone" else model
        frozen.to(torch.bfloat16 if how == "cast" else torch.float32)

        def loss(x):
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
                made = frozen(x.to(frozen[0].bias.dtype)).to(x.dtype)
            return regression(model, made) if place == "backbone" else F.mse_loss(model(x), made[:, :4])

        sgd_steps(whole, loss, trained=list(model.parameters()))

    assert outcome_of(train, "plain", how) == "pass"


def test_a_result_is_kept_and_not_computed_twice():
    def train(again):
        model = mlp()
        sgd_steps(model, lambda x: (made := model(x)).square().mean() + (model(x) if again else made).sin().mean())

    assert outcome_of(train, True, False) == "pass"


@pytest.mark.parametrize(
    ("plain", "fast", "expected"),
    [
        ("dict", "list", "pass"),
        ("made anew", "list", "pass"),
        ("dict", "slower", "stale-state at step 0"),
        ("dict", "early", "stale-state at step 0"),
    ],
)
def test_an_average_in_a_plain_container(plain, fast, expected):
    def train(how):
        model = mlp()
        kept = {name: each.detach().clone() for name, each in model.named_parameters()}
        kept = list(kept.values()) if how == "list" else kept

        def average():
            nonlocal kept
            slow = kept if how == "list" else list(kept.values())
            live = [each.detach() for each in model.parameters()]
            if how == "made anew":
                kept = dict(zip(kept, torch._foreach_lerp(slow, live, 0.5), strict=True))
            else:
                torch._foreach_lerp_(slow, live, 0.4 if how == "slower" else 0.5)

        sgd_steps(model, lambda x: regression(model, x), **{"before" if how == "early" else "after": average})

    assert outcome_of(train, plain, fast) == expected
