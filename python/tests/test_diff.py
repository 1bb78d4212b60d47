"""The function `diff`: its results, errors and warnings, and what it leaves behind."""

import gc
import os
import random
import weakref

import pytest
import torch
from loops import Loop, judged, mlp, regression
from support import outcome
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks

import lockstep
from lockstep._find.census import MODULE, instances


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


def test_no_model_outlives_its_run():
    class Scaled(nn.Sequential):
        def __init__(self):
            super().__init__(*mlp())
            self.scale = nn.Parameter(torch.tensor(1.0))
            assert not made
            made.add(self)

        def forward(self, x):
            return [(y := super().forward(x)) + self.scale, y * self.scale][1]

    made = weakref.WeakSet()
    assert outcome(judged(Loop(Scaled), autocast=True)) == "pass"
    assert not made


def test_the_search_for_modules_keeps_no_tensor_alive():
    tensor = torch.zeros(1)
    alive = weakref.ref(tensor)
    gc.disable()
    try:
        instances(MODULE)
        del tensor
        assert alive() is None
    finally:
        gc.enable()
