"""The command `diff`, on scripts that have no line of lockstep."""

import json
import os
import runpy
import shlex
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from sharded import on_two_ranks, train
from support import PROGRAM, ROOT, outcome

import lockstep

PYTHON = shlex.quote(sys.executable)
SCRIPT = """
import os, torch
print("noise on standard output")
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), float(os.environ.get("RATE", 0.1)))
for x in torch.randn(50, 8, 4):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
torch.save(model.state_dict(), "saved.pt")
"""


def start(folder, *words, **variables):
    (folder / "scratch").mkdir(exist_ok=True)
    (folder / "train.py").write_text(SCRIPT)
    environment = os.environ | {"TMPDIR": str(folder / "scratch"), "PYTHONPATH": ""} | variables
    words = [PROGRAM, "diff", *words, "--json", "-"]
    return subprocess.Popen(words, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def diff(folder, *words, **variables):
    with start(folder, *words, **variables) as program:
        return json.load(program.stdout)["cases"][0], program.wait()


def left_behind(folder):
    return list((folder / "scratch").glob("lockstep*"))


@pytest.mark.parametrize(
    ("script", "plain", "right", "cause"),
    [
        ("ensemble", "loop", "fixed", "missing-gradient"),
        ("flow", "plain", "fixed", "missing-gradient"),
        ("vgg16", "plain", "parallel", "missing-gradient"),
        ("accumulate", "plain", "fixed", "forward-differs"),
    ],
)
def test_the_examples_get_their_verdicts(monkeypatch, script, plain, right, cause):
    monkeypatch.syspath_prepend(ROOT / "examples/python")
    main = runpy.run_path(str(ROOT / "examples/python" / f"{script}.py"))["main"]
    results = [lockstep.diff(partial(main, plain), partial(main, other), 2, speed=False) for other in ("broken", right)]
    assert [outcome(result.to_dict()) for result in results] == [f"{cause} at step 0", "pass"]


@pytest.mark.slow
def test_a_run_ends_after_its_last_step_and_the_users_sitecustomize_runs(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("import os; os.environ['RATE'] = '0.2'")
    fast = f"PYTHONPATH=own {PYTHON} train.py; touch went-on"
    result, status = diff(tmp_path, f"{PYTHON} train.py", fast, "--steps", "1")
    assert (outcome(result), status) == ("learning-rate at step 0", 1)
    assert not [*tmp_path.glob("saved.pt"), *tmp_path.glob("went-on"), *left_behind(tmp_path)]


@pytest.mark.parametrize(
    ("command", "words"), [("echo first; echo last words; exit 3", "last words"), ("echo all done", "all done")]
)
def test_a_command_that_fails_or_never_trains_is_an_error_with_its_output(tmp_path, command, words):
    result, status = diff(tmp_path, "true", command)
    assert (result["verdict"], status) == ("error", 2)
    assert result["reason"].strip().endswith(words)


def test_an_interrupt_ends_the_command_and_leaves_no_files(tmp_path):
    with start(tmp_path, "true", "sleep 100 & echo $! > next; mv next child; wait") as program:
        while not (tmp_path / "child").exists():
            assert program.poll() is None
            time.sleep(0.01)
        program.terminate()
        assert program.wait() == -signal.SIGTERM
    state = Path("/proc", (tmp_path / "child").read_text().strip(), "stat")
    assert not state.exists() or state.read_text().split()[2] == "Z"
    assert not left_behind(tmp_path)


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        *((how, "pass") for how in ("ddp", "tensor", "pipeline")),
        # There Gloo's reduce-scatter sums when it is asked for the mean: pytorch/pytorch#162338.
        ("fsdp", "gradient-scale at step 0" if torch.__version__.startswith("2.8.") else "pass"),
        ("ddp-summed", "gradient-scale at step 0"),
        ("unreduced", "gradient-differs at step 0"),
    ],
)
def test_two_ranks(how, expected):
    result = lockstep.diff(partial(train, "plain"), partial(on_two_ranks, how), 2, speed=False)
    assert outcome(result.to_dict()) == expected
