"""DeepSpeed's ZeRO and torchao's optimizer, with the real libraries."""

from functools import partial

import pytest
import torch
import zero
from support import outcome

import lockstep

pytest.importorskip("deepspeed")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_each_stage_passes_and_an_error_is_located(stage, dtype):
    fixed, buggy = (
        lockstep.diff(zero.train_plainly, partial(zero.train_with_zero, stage, dtype, factor), 3, False).to_dict()
        for factor in (1, 1.05)
    )
    assert outcome(fixed) == "pass"
    assert "logic" in [each["name"] for each in fixed["checks"] if each["verdict"] == "equivalent"]
    assert buggy["first"]["layer"] == "up"


def test_one_stage_is_the_reference_of_another_in_a_long_run():
    result = lockstep.diff(partial(zero.train_with_zero, 3), partial(zero.train_with_zero, 1), 2, False, until=10)
    assert outcome(result.to_dict()) == "pass"


def train_in_8_bits(factor=1, autocast=False, betas=(0.9, 0.999), bits=8):
    from torchao.optim import AdamW8bit

    model = zero.Model(factor)
    model.head = torch.nn.Linear(32, 128)  # smaller ones are not quantised
    optimizer = (AdamW8bit if bits == 8 else torch.optim.AdamW)(model.parameters(), 1e-3, betas)
    for tokens in torch.randint(zero.WORDS, (3, 16, 8)):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = zero.loss_of(model, tokens)
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("plain", "fast", "expected"),
    [
        ({"bits": 32}, {}, "pass"),
        ({}, {"autocast": True}, "pass"),
        ({}, {"factor": 1.05}, "gradient-differs at step 0"),
        ({"bits": 32}, {"betas": (0.9, 0.99)}, "update-differs at step 0"),
    ],
)
def test_state_in_8_bits_is_judged(plain, fast, expected):
    result = lockstep.diff(partial(train_in_8_bits, **plain), partial(train_in_8_bits, **fast), 3, False)
    assert outcome(result.to_dict()) == expected
