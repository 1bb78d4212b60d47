"""The function `diff`, on trainings that have no line of lockstep."""

import copy
import json
import os
import random
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from support import outcome
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks

import lockstep


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), *middle, nn.Linear(32, 4))


def adamw(model):
    return [torch.optim.AdamW(model.parameters(), 1e-2)]


def regression(model, x):
    return F.mse_loss(model(x), x[:, :4].sin())


@dataclass
class Loop:
    model: object = mlp
    optimizers: object = adamw
    loss: object = regression
    wrap: object = lambda model: model
    seed: int = 0
    data_seed: int = 1
    parts: int = 1
    autocast: bool = False
    clip: float | None = None
    decay: float | None = None

    def __call__(self):
        torch.manual_seed(self.seed)
        net = self.model()
        average = copy.deepcopy(net) if self.decay else None
        optimizers, model = self.optimizers(net), self.wrap(net)
        for batch in torch.randn(50, 16, 8, generator=torch.Generator().manual_seed(self.data_seed)):
            net.zero_grad()
            for x in batch.chunk(self.parts):
                with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
                    loss = self.loss(model, x) / self.parts
                loss.backward()
            if self.clip:
                nn.utils.clip_grad_norm_(net.parameters(), self.clip)
            for optimizer in optimizers:
                optimizer.step()
            for slow, live in zip(average.parameters(), net.parameters(), strict=True) if average else ():
                slow.detach().lerp_(live.detach(), 1 - self.decay)
        raise AssertionError("it was not stopped after its last step")


def judged(plain, **changes):
    return lockstep.diff(plain, replace(plain, **changes), steps=3, speed=False).to_dict()


def test_a_pass_has_a_speed_and_leaves_nothing_behind():
    def surroundings():
        functions = nn.Module.__call__, torch.autograd.backward, torch.compile, torch.optim.Optimizer.__init__
        settings = torch.get_default_dtype(), torch.is_autocast_enabled("cpu"), torch._C._len_torch_function_stack()
        hooks = list(_global_optimizer_post_hooks)
        kernels = torch._C._dispatch_has_kernel_for_dispatch_key("aten::normal_", "BackendSelect")
        return functions, settings, hooks, kernels, dict(os.environ), torch.get_rng_state().tolist(), random.getstate()

    lockstep.diff(Loop(), Loop(), steps=1, speed=False)  # importing Dynamo patches torch too
    before = surroundings()
    result = lockstep.diff(Loop(), Loop(parts=8, autocast=True))
    assert surroundings() == before
    result.assert_equivalent()
    assert result.verdict == "equivalent"
    speed = result.to_dict()["speed"]
    assert speed["speedup_quartiles"][0] <= speed["speedup"] <= speed["speedup_quartiles"][1]
    assert speed["peak_bytes"] > 0
    assert result.to_dict()["working_resolution"] < 0.05
    assert "x the reference" in str(result)


def test_a_failure_is_an_assertion_error_with_the_report():
    result = lockstep.diff(Loop(), Loop(loss=lambda model, x: 2 * regression(model, x)))
    with pytest.raises(AssertionError, match=r"DIVERGED at step 0.*gradient-scale"):
        result.assert_equivalent()
    assert "speed" not in result.to_dict()


@pytest.mark.parametrize(
    ("candidate", "words"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: None, "without a step")],
    ids=["fails", "idle"],
)
def test_a_function_that_does_not_train_is_an_error(candidate, words):
    result = lockstep.diff(Loop(), candidate)
    assert (result.verdict, words in str(result)) == ("error", True)


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="shell command or a function"):
        lockstep.diff(Loop(), 3)
    with pytest.raises(ValueError, match="--steps"):
        lockstep.diff(Loop(), Loop(), steps=0)


@pytest.mark.parametrize(
    ("changes", "cause", "advice"),
    [({"seed": 1}, "initial-state-differs", "same weights"), ({"data_seed": 2}, "inputs-differ", "same samples")],
)
def test_sides_that_start_apart_are_told_what_to_do(changes, cause, advice):
    result = judged(Loop(), **changes)
    assert outcome(result) == f"{cause} at step 0"
    assert advice in result["cause"]["advice"]


def test_mistakes_of_both_sides_are_warnings():
    def with_a_spare():
        model = mlp(nn.Linear(32, 32))
        model.spare = nn.Parameter(torch.ones(3))
        return model

    def optimizers(model):
        groups = [{"params": [model.spare, *model[0].parameters()]}, {"params": [model[3].weight], "lr": 0}]
        return [torch.optim.SGD([*groups, {"params": model[2].parameters()}], 0.1)]

    result = judged(Loop(with_a_spare, optimizers), parts=2)
    assert outcome(result) == "pass"
    assert [warning.rpartition(": ")[2] for warning in result["warnings"]] == ["3.bias.", "spare.", "3.weight."]


def test_clipping_does_not_hide_the_factor():
    result = judged(Loop(clip=0.01), loss=lambda model, x: (loss := regression(model, x)) / 2 + loss.detach() / 2)
    assert outcome(result) == "gradient-scale at step 0"
    assert "0.5 " in json.dumps(result["cause"]["evidence"])


@pytest.mark.parametrize(("decay", "expected"), [(0.9, "pass"), (0.91, "stale-state at step 0")])
def test_a_moving_average_is_found_without_being_named(decay, expected):
    assert outcome(judged(Loop(decay=0.9), parts=2, decay=decay)) == expected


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
