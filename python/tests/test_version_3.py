"""A program written against the third release, which uses all that it added to the module `lockstep`.

Later releases add files beside this one and leave it as it is.
"""

import pytest
import torch

import lockstep


def train(seed=0, autocast=False):
    torch.manual_seed(seed)
    model = torch.nn.Linear(8, 64)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.randn(20, 16, 8):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()


def test_the_keywords_of_diff():
    result = lockstep.diff(
        lambda: train(1),
        train,
        steps=2,
        speed=False,
        seed=0,
        timeout=600,
        allow=["inputs", "initial-state"],
        strict=True,
        name="mine",
        logic=False,
    ).to_dict()
    assert (result["name"], result["judged_steps"]) == ("mine", [0, 1])
    assert result["verdict"] in ("identical", "equivalent")
    assert {"inputs", "initial-state"} <= {each["kind"] for each in result["unjudged"]}
    assert all(each.keys() >= {"kind", "what", "why"} for each in result["unjudged"])


def test_one_function_and_a_long_run():
    result = lockstep.diff(lambda: train(autocast=True), steps=2, until=6, speed=False).to_dict()
    assert (result["verdict"], result["checked_steps"]) == ("equivalent", 6)
    assert result["working_resolution"] < 0.1


def test_a_call_that_passes():
    x = torch.linspace(-3, 3, 512).view(16, 32).requires_grad_()
    result = lockstep.diff_call(
        plain=torch.nn.functional.silu,
        fast=lambda x: x * x.sigmoid(),
        examples=[(x,), (x[:8].detach(),)],
        speed=True,
        max_resolution=0.1,
        precision="float32",
        derive=True,
        allow="coarse",
        name="mine",
        tolerance=[("output/*", 1e-4, "a reason")],
    )
    assert isinstance(result, lockstep.Result)
    assert result.assert_equivalent() is None
    assert result.arguments is None
    case = result.to_dict()
    assert case["judged"].keys() >= {"examples", "derived_inputs"}
    assert case["speed"].keys() >= {"speedup", "speedup_quartiles", "peak_bytes", "reference_peak_bytes"}
    for each in ("forward", "backward"):
        assert case["speed"][each].keys() >= {"seconds", "seconds_quartiles", "reference_seconds"}


def test_a_call_that_diverges(tmp_path):
    x = torch.linspace(-3, 3, 64)
    result = lockstep.diff_call(torch.sin, torch.cos, (x,), save=tmp_path / "call.pt", known_failure="a reason")
    case = result.to_dict()
    assert (result.verdict, case["cause"]["id"], case["expected"]["met"]) == ("diverged", "forward-differs", True)
    assert (case["first"]["step"], case["first"]["input"]["words"]) == (0, "example 0")
    result.assert_equivalent()
    with pytest.raises(AssertionError):
        lockstep.diff_call(torch.sin, torch.sin, (x,), False, known_failure="a reason").assert_equivalent()
    assert torch.equal(result.arguments[0], x)
    assert torch.equal(torch.load(tmp_path / "call.pt")[0], x)
