"""`upgrade --script` reruns a training as often as the checks need."""

import json
import subprocess
import sys

import pytest
from check_torch import fault_of, faults, own_sources
from reruns import rerun
from support import PROGRAM, ROOT, Training, outcome

SCRIPT = """
import os, sys, torch
sys.path.insert(0, {tests!r})
from support import *

Training(sys.argv[1], steps=3, reordered="REORDERED" in os.environ).record("unused")
open("finished", "a").write(str(torch.get_default_dtype()))
assert torch.get_default_dtype() == torch.float32
"""


UNSEEDED = """
import torch

assert torch.initial_seed() == 7
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(9):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
"""


def upgrade(folder, to, script, *arguments, flags=()):
    new = folder / "python"
    new.write_text(f"#!/bin/sh\n{to}\n")
    new.chmod(0o755)
    words = ["upgrade", *flags, "--json=-", "--from", sys.executable, "--to", new, "--script", script, "--", *arguments]
    done = subprocess.run([PROGRAM, *words], capture_output=True, cwd=folder)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)["cases"][0]


def tilt(step, model, optimizer):
    if step == 2:
        next(model.parameters()).grad[0] *= 1.01


def clamp_afterwards(step, model, optimizer):
    return lambda: step == 1 and next(model.parameters()).detach().clamp_(-0.1, 0.1)


def changed(model, **changes):
    return rerun(Training(model, steps=3), Training(model, steps=3, **changes))


def test_every_patch_and_private_name_fits_this_torch():
    assert faults(own_sources()) == []


def test_a_patch_or_private_name_that_does_not_fit_is_named():
    assert "begins with ('tensors',)" in fault_of("torch.autograd", "backward", "roots")
    gone, unlisted = faults(["from torch import nn\ntorch._C._gone()\nreplace(undo, nn.Module, 'train', None)"])
    assert "_gone" in gone
    assert "nn.Module" in unlisted


def test_a_script_with_no_line_of_lockstep_is_judged(tmp_path):
    result = upgrade(tmp_path, f'exec "{sys.executable}" "$1" broken', ROOT / "examples/python/flow.py", "plain")
    assert outcome(result) == "missing-gradient at step 0"


@pytest.mark.slow
def test_a_script_gets_the_steps_and_the_seed(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(UNSEEDED)
    result = upgrade(tmp_path, f'exec "{sys.executable}" "$@"', script, flags=["--steps=2", "--seed=7"])
    assert (outcome(result), result["judged_steps"]) == ("pass", [0, 1])
    assert "--steps=2 --seed=7" in result["replay"].replace("'", "")


@pytest.mark.slow
def test_a_float32_script_is_judged_in_float64_and_its_altered_runs_are_stopped(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT.format(tests=str(ROOT / "python/tests")))
    result = upgrade(tmp_path, f'REORDERED=1 exec "{sys.executable}" "$@"', script, "conv")
    assert [check["name"] for check in result["checks"]] == ["logic", "traces", "end to end", "layers"]
    assert result["resolution"] < 1e-8
    assert not (tmp_path / "finished").exists()


@pytest.mark.parametrize(
    ("fault", "expected"), [(tilt, "gradient-differs at step 2"), (clamp_afterwards, "stale-state at step 2")]
)
def test_what_one_pair_of_float32_traces_cannot_show(fault, expected):
    assert outcome(changed("relu", reordered=True, fault=fault)) == expected


def test_a_script_that_quits_early_on_one_side_is_no_pass():
    result = changed("tanh", fault=lambda step, *_: step == 1 and sys.exit(0), options={"only": "grad/*"})
    assert outcome(result) == "inconclusive: The candidate takes 1 step, and the reference 3."
