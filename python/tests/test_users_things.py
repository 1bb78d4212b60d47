"""A diff changes no file and no object of its user's, and gives no credential away."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import saving
import torch
from loops import Loop, mlp
from support import PROGRAM, outcome
from torch import nn

import lockstep

SAVING = shlex.join([sys.executable, saving.__file__])


def files_in(folder):
    return {
        path: (path.lstat().st_mode, path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


@pytest.fixture
def work(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    (tmp_path / "scratch").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    return tmp_path / "work"


@pytest.mark.parametrize("writer", ["torch", "safetensors", pytest.param("trainer", marks=pytest.mark.slow)])
def test_a_function_that_saves_at_every_step_and_resumes(work, writer):
    saving.main(writer, "plain", "2")
    before = files_in(work)
    result = lockstep.diff(partial(saving.main, writer, "plain"), partial(saving.main, writer, "fast"), 2)
    assert (outcome(result.to_dict()), files_in(work)) == ("pass", before)


@pytest.mark.parametrize(
    "writer", ["safetensors", *(pytest.param(each, marks=pytest.mark.slow) for each in ("torch", "trainer"))]
)
def test_a_command_that_saves_at_every_step_and_resumes(work, writer):
    saving.main(writer, "plain", "2")
    before = files_in(work)
    result = lockstep.diff(partial(saving.main, writer, "plain"), f"{SAVING} {writer} plain", 2, speed=False)
    assert (result.verdict, files_in(work)) == ("identical", before)


CHANGES = (
    "echo more >> log; : > emptied; rm gone; mv moved there; mv folder other; rm -r tree; echo new > link; "
    "echo new > first-name; echo new > next; mv next replaced; ln -sf log pointer; chmod 700 script"
)


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_whatever_a_program_does_to_the_files_is_undone(work, ending):
    for name in (
        "log",
        "emptied",
        "gone",
        "moved",
        "folder/a",
        "tree/deep/b",
        "target",
        "first-name",
        "replaced",
        "script",
    ):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(name)
    (work / "gone").chmod(0o750)
    (work / "link").symlink_to("target")
    (work / "pointer").symlink_to("moved")
    (work / "second-name").hardlink_to("first-name")
    before = files_in(work)
    command = f"{CHANGES}; touch ready" + "; sleep 100" * (ending is not None)
    with subprocess.Popen([PROGRAM, "diff", "true", command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as diff:
        while ending is not None and not (work / "ready").exists():
            assert diff.poll() is None
            time.sleep(0.01)
        if ending is not None:
            diff.send_signal(ending)
        diff.communicate()
    assert {path: state for path, state in files_in(work).items() if path in before} == before
    assert not list(Path(os.environ["TMPDIR"]).iterdir())


def test_what_a_function_shares_with_its_caller_is_as_before():
    backbone = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).requires_grad_(False)
    head = mlp()
    before = {name: each.clone() for name, each in nn.Sequential(backbone, head).state_dict().items()}
    plain = Loop(lambda: nn.Sequential(backbone, head), lambda _: [torch.optim.AdamW(head.parameters())])
    result = lockstep.diff(plain, Loop(plain.model, plain.optimizers, autocast=True), 2, speed=False)
    assert outcome(result.to_dict()) == "pass"
    torch.testing.assert_close(dict(nn.Sequential(backbone, head).state_dict()), before, rtol=0, atol=0)
    assert all(each.grad is None and not each._backward_hooks for each in head.parameters())


def test_a_shared_generator_starts_each_run_alike():
    generator = torch.Generator().manual_seed(0)
    before = generator.get_state()
    loop = Loop(loss=lambda model, x: model(x + torch.randn(x.shape, generator=generator)).square().mean())
    assert lockstep.diff(loop, loop, 2, speed=False).verdict == "identical"
    assert generator.get_state().equal(before)


def test_no_credential_is_printed_or_stored(work):
    command = "HF_TOKEN=sesame-1 sh -c 'echo $HF_TOKEN $OWN_API_KEY; exit 1' --password 'sesame 2' --tokenizer gpt2"
    files = ["--json=r.json", "--junit=r.xml", "--html=r.html"]
    done = subprocess.run(
        [PROGRAM, "diff", "WANDB_API_KEY=sesame-3 true", command, *files],
        env=os.environ | {"OWN_API_KEY": "sesame-4"},
        capture_output=True,
        text=True,
    )
    texts = [done.stdout, done.stderr, *(path.read_text() for path in work.iterdir())]
    assert (len(texts), [text for text in texts if "sesame" in text]) == (5, [])
    assert json.loads((work / "r.json").read_text())["cases"][0]["name"].endswith("--password *** --tokenizer gpt2")
