"""A program written against the second release, which uses all that it added to the module `lockstep`.

Later releases add files beside this one and leave it as it is.
"""

import pytest
import torch
from safetensors.torch import load_file

import lockstep


def train(scale=1.0):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.randn(20, 8, 4):
        optimizer.zero_grad()
        (scale * model(x).square().mean()).backward()
        optimizer.step()


def test_a_pass():
    result = lockstep.diff(reference=train, candidate=train, steps=2, speed=True, max_resolution=0.01)
    assert isinstance(result, lockstep.Result)
    assert result.verdict == "identical"
    assert result.assert_equivalent() is None
    assert {"name", "verdict", "resolution", "working_resolution", "speed"} <= result.to_dict().keys()


def test_a_divergence():
    result = lockstep.diff(train, lambda: train(2.0), 2, False)
    assert result.verdict == "diverged"
    assert result.to_dict()["first"]["step"] == 0
    with pytest.raises(AssertionError, match=result.to_dict()["cause"]["id"]) as raised:
        result.assert_equivalent()
    assert str(result).strip() in str(raised.value)


def test_a_side_may_be_a_command():
    assert lockstep.diff("exit 1", "exit 1").verdict == "error"


def test_record_finds_the_optimizer_and_keeps_an_evaluation_and_an_export(tmp_path):
    model = torch.nn.Linear(4, 4)
    x = torch.randn(8, 4)
    with lockstep.record(model, None, tmp_path, 2, evaluate=lambda: model(x), export=model.state_dict):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    keys = {key for file in tmp_path.glob("*.safetensors") for key in load_file(file)}
    assert {"grad", "eval", "export"} <= {key.split("/")[0] for key in keys}
