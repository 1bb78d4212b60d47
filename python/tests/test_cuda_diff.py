"""`diff` on a GPU. test_cuda_reenacted.py runs the pairs that a CPU can stand in for."""

import pytest
from pairs import Training
from support import outcome

import lockstep


def judged(device, shared, added, **more):
    plain, fast = (Training(device, words.split(), **more) for words in (shared, f"{shared} {added}"))
    return lockstep.diff(plain, fast, steps=3, speed=False).to_dict()


def check_pass(result):
    assert outcome(result) == "pass"
    assert not result["coarse"]
    checks = {check["name"]: check["verdict"] for check in result["checks"]}
    assert result["verdict"] == "identical" or {checks["logic"], checks["layers"]} <= {"identical", "equivalent"}


@pytest.mark.parametrize(
    ("shared", "added"),
    [
        ("", ""),
        ("", "fused"),
        ("", "tf32"),
        ("", "efficient"),
        ("", "bfloat16 flash fused"),
        ("", "bfloat16 cudnn"),
        ("", "float16 flash fused"),
        ("", "graphed"),
        ("", "data-parallel"),
        ("shifted-keys math", "bfloat16 efficient"),
        ("pure-bfloat16", "flash"),
        ("lora", "bfloat16 flash"),
        ("convolutions", "bfloat16 channels-last fused"),
        ("convolutions", "float16 channels-last"),
        ("convolutions", "tf32"),
        ("convolutions", "data-parallel"),
    ],
)
def test_a_correct_speed_up_passes_with_both_checks(device, shared, added):
    check_pass(judged(device, shared, added))


@pytest.mark.parametrize("shared", ["", "lora"])
@pytest.mark.parametrize("added", ["bfloat16 flash fused", "float16 data-parallel"])
def test_a_bug_in_16_bits_is_located(device, shared, added):
    assert judged(device, shared, f"{added} bug")["first"]["layer"].startswith("2.up")
