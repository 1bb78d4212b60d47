"""Runs that hold their tensors on a GPU."""

import os
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
from held_sums import check_reductions
from pairs import Training
from support import outcome

import lockstep

PROGRAM = "import sys, torch, pairs; pairs.Training(torch.device('cuda', 0), sys.argv[1:])()"


@pytest.mark.parametrize("seed", range(12))
def test_the_device_measures_what_the_core_would(tmp_path, device, seed):
    check_reductions(tmp_path, seed, device)


@pytest.mark.parametrize(
    ("shared", "added"),
    [("", "fused"), ("", "bfloat16 flash bug"), ("pure-bfloat16", "flash"), ("convolutions", "float16 data-parallel")],
)
def test_the_verdict_is_that_of_the_store(device, shared, added):
    words = shared.split(), f"{shared} {added}".split()
    stored = lockstep.diff(*(Training(device, each) for each in words), 3, speed=False).to_dict()
    with mock.patch.dict(os.environ, LOCKSTEP_HOLD_FROM="0", PYTHONPATH=str(Path(__file__).parent)):
        held = lockstep.diff(*(shlex.join([sys.executable, "-c", PROGRAM, *each]) for each in words), 3).to_dict()
    assert outcome(held) == outcome(stored)
    assert held.get("first", {}).get("layer") == stored.get("first", {}).get("layer")
    assert held.get("working_resolution", 0) == pytest.approx(stored.get("working_resolution", 0), rel=0.2)
