"""What a report says beyond its verdict, so that it leads to the fix."""

import inspect
import shlex
import sys
from functools import partial

import pytest
import torch
from loops import Loop, mlp, steeper
from test_habits import Model, batch, fit, go_back, judged, keeps_a_spare_copy
from torch import nn

import lockstep


def test_a_divergence_has_the_lines_around_it():
    result = judged(keeps_a_spare_copy, "buggy")
    first = inspect.getsourcelines(Model.forward)[1]
    assert result["first"]["line"].endswith(f"test_habits.py:{first + 1}")
    assert f"test_habits.py:{first + 2}." in result["cause"]["advice"]


class Norm(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.weight, self.inside = nn.Parameter(torch.ones(32)), inside

    def forward(self, x):
        return self.weight * self.inside(x * x.square().mean(-1, keepdim=True).rsqrt())


@pytest.mark.parametrize("spoil", [lambda x: 1.1 * x, partial(steeper, factor=1.1)], ids=["forward", "backward"])
def test_an_error_in_a_norm_does_not_read_as_if_the_norm_were_clear(spoil):
    plain = Loop(lambda: mlp(Norm(lambda x: x)))
    fast = Loop(lambda: mlp(Norm(lambda x: spoil(x) if torch.is_autocast_enabled("cpu") else x)), autocast=True)
    advice = lockstep.diff(plain, fast, 2, speed=False).to_dict()["cause"]["advice"]
    assert "between 0 and 2. That includes 2 itself." in advice


def test_a_failing_rank_shows_its_own_traceback(tmp_path):
    (script := tmp_path / "train.py").write_text("raise KeyError('of the rank')")
    words = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        "--nproc-per-node=2",
        str(script),
    ]
    assert "KeyError: 'of the rank'" in lockstep.diff(shlex.join(words), shlex.join(words), 1).to_dict()["reason"]


def test_a_nan_on_both_sides_gets_its_layer():
    def train():
        model = Model("plain")
        model.down.register_forward_pre_hook(lambda _, inputs: inputs[0].log())
        fit(model)

    result = lockstep.diff(train, train, 2, speed=False)
    assert result.verdict == "inconclusive"
    assert "first NaN or infinity is in the forward pass of down" in " ".join(result.to_dict()["notes"])


def test_a_checkpoint_around_batch_norm_gets_advice_that_fits():
    def train(variant):
        model = Model("plain")
        model.up = nn.Sequential(model.up, nn.BatchNorm1d(32), nn.Tanh())
        if variant == "buggy":
            model.up.forward = partial(torch.utils.checkpoint.checkpoint, model.up.forward, use_reentrant=False)
        fit(model)

    assert "as activation checkpointing does" in judged(train, "buggy")["cause"]["advice"]


def test_clipping_by_hand_does_not_shift_the_blame():
    def train(variant):
        model = Model(variant)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def clip():
            norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm()
            torch._foreach_div_([each.grad for each in model.parameters()], 10 * norm)

        for step in range(3):
            optimizer.zero_grad()
            go_back(model, *batch(step))
            clip()
            optimizer.step()

    assert judged(train, "buggy")["first"]["layer"] == "up"


def test_the_log_of_a_chatty_training_stays_short(tmp_path):
    size = tmp_path / "size"
    chatty = f"head -c 30000000 /dev/zero; sleep 1; stat -L -c %s /proc/$$/fd/2 | tee {size}; false"
    assert lockstep.diff(chatty, chatty, 1).verdict == "error"
    assert int(size.read_text()) < 2_000_000
