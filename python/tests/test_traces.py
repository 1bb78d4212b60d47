"""What version 2 of the trace adds to a recording, and the false passes that it ends."""

import multiprocessing
import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from support import PROGRAM, Net, ScaleGradients, Training, compare, followed, outcome, unjudged
from torch import nn
from torch.func import functional_call, stack_module_state

import lockstep

PLAIN = Training()
EXACT = Training(dtype=torch.float64)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def crash():
    raise MemoryError


@pytest.mark.parametrize("end", [kill, crash])
def test_a_run_that_breaks_off_is_unfinished(tmp_path, end):
    def record():
        with suppress(MemoryError):
            replace(PLAIN, fault=lambda step, *_: step == 3 and end()).record(tmp_path / "fast")

    child = multiprocessing.get_context("fork").Process(target=record)
    child.start()
    child.join()
    PLAIN.record(tmp_path / "plain")
    result = compare(tmp_path)
    assert (result["verdict"], result["checks"][0]["steps"]) == ("inconclusive", 3)
    assert "stopped after 3 of 5 steps" in result["reason"]


def test_a_loop_that_ends_early_passes(tmp_path):
    with pytest.warns(UserWarning, match="ended after 5 of the 9 steps"):
        PLAIN.record(tmp_path / "fast", steps=9)
    PLAIN.record(tmp_path / "plain")
    result = compare(tmp_path)
    assert result["verdict"] == "identical"
    assert "ended after 5 of the 9 steps" in result["notes"][-1]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_follower_that_keeps_only_gradients_still_judges_the_update(tmp_path, optimizer, dtype):
    def decay(step, model, optimizer):
        optimizer.param_groups[0]["weight_decay"] = 0.1

    plain = Training(optimizer=optimizer, dtype=dtype)
    for name, fault, expected in (("right", None, "pass"), ("wrong", decay, "update-differs at step 0")):
        replace(plain, reordered=True, fault=fault).record(tmp_path / name / "fast")
        plain.record(tmp_path / name / "plain", follow=tmp_path / name / "fast", only="grad/*")
        assert outcome(compare(tmp_path / name)) == expected


def test_a_follower_of_another_leader_is_a_mix_up(tmp_path):
    followed(tmp_path, PLAIN)
    replace(PLAIN, fault=ScaleGradients(1, 2)).record(tmp_path / "fast", overwrite=True)
    done = subprocess.run([PROGRAM, "compare", tmp_path / "plain", tmp_path / "fast"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "followed another run" in done.stderr


def test_a_factor_is_found_behind_clipping(tmp_path):
    class Doubled(Training):
        def loss(self, model, x, y):
            loss = super().loss(model, x, y)
            return 2 * loss - loss.detach()

    plain = Training(clip=0.01)
    assert outcome(followed(tmp_path / "right", plain, reordered=True)) == "pass"
    Doubled(clip=0.01).record(tmp_path / "fast")
    plain.record(tmp_path / "plain", follow=tmp_path / "fast")
    result = compare(tmp_path)
    assert outcome(result) == "gradient-scale at step 0"
    assert result["cause"]["factor"] == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize(("written_back", "expected"), [(True, "pass"), (False, "stale-state at step 1")])
def test_a_stack_that_is_not_written_back_shows_in_the_export(tmp_path, written_back, expected):
    def train(folder, stacked, **options):
        torch.manual_seed(0)
        members = [nn.Linear(3, 2) for _ in range(4)]
        stack, _ = stack_module_state(members)
        optimizer = torch.optim.Adam(stack.values() if stacked else nn.ModuleList(members).parameters(), 0.05)

        def export():
            for name, rows in stack.items() if stacked and written_back else ():
                for member, row in zip(members, rows, strict=True):
                    member.get_parameter(name).copy_(row)
            return members

        with lockstep.record(
            stack if stacked else members, optimizer, folder, 3, stacked=stacked, export=export, **options
        ):
            for _ in range(3):
                x = torch.randn(8, 3)
                if stacked:
                    results = torch.vmap(functional_call, (None, 0, None))(members[0], stack, x)
                else:
                    results = torch.stack([member(x) for member in members])
                optimizer.zero_grad()
                results.square().sum().backward()
                optimizer.step()

    train(tmp_path / "fast", stacked=True)
    train(tmp_path / "plain", stacked=False, follow=tmp_path / "fast")
    assert outcome(compare(tmp_path)) == expected


def test_an_evaluation_is_compared_and_leaves_the_training_alone(tmp_path):
    def train(folder, forgets_eval=False, evaluates=True):
        nets = []

        def evaluate():
            return nets[0].train(forgets_eval)(torch.ones(4, 64).cumsum(0))

        options = {"evaluate": evaluate} if evaluates else {}
        Training("dropout", wrap=lambda net: nets.append(net) or net).record(folder, **options)

    train(tmp_path / "plain")
    train(tmp_path / "fast", evaluates=False)
    result = compare(tmp_path)
    assert (result["verdict"], unjudged(result, "tensors")) == ("identical", ["eval"])
    train(tmp_path / "wrong/plain")
    train(tmp_path / "wrong/fast", forgets_eval=True)
    assert compare(tmp_path / "wrong")["first"] == {"step": 1, "tensor": "eval/0"}


def test_a_number_in_an_evaluation_is_compared(tmp_path):
    for name, error in (("plain", 0.5), ("fast", 1.0)):
        PLAIN.record(tmp_path / name, evaluate=lambda error=error: {"output": torch.ones(2), "error": error})
    assert compare(tmp_path)["first"] == {"step": 1, "tensor": "eval/error"}


def test_frozen_weights_are_stored_once(tmp_path):
    def model():
        return Net(nn.Linear(64, 2000).requires_grad_(False), nn.Tanh(), nn.AdaptiveAvgPool1d(8), nn.Linear(8, 4))

    assert outcome(followed(tmp_path, Training(model, steps=8))) == "pass"
    assert sum(file.stat().st_size for file in (tmp_path / "fast").iterdir()) < 1.2 * 64 * 2000 * 4
