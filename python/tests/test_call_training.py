"""diff_call on kernels that are right in one call with fresh weights, and wrong in a training."""

import types

import pytest
import torch
import torch.nn.functional as F
from test_calls import custom, judged, normal, place
from torch import nn

X = normal(8, 32)
OVERLAP = " with another call before its backward pass"


def forgets_its_weight(gradient, x, _):
    return gradient, (gradient * x).sum(0)


def with_forward(module, forward):
    module.forward = types.MethodType(forward, module)
    return module


def scale(multiply):
    return with_forward(nn.RMSNorm(32), lambda self, x: multiply(x, self.weight))


def linear(forward=nn.Linear.forward):
    torch.manual_seed(0)
    return with_forward(nn.Linear(32, 16, bias=False), forward)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_of_ones_hides_no_error(dtype):
    wrong, x = custom(torch.mul, forgets_its_weight), normal(8, 32, dtype=dtype)
    ones = torch.ones(32, dtype=dtype, requires_grad=True)
    plain, fast = scale(torch.mul).to(dtype), scale(wrong).to(dtype)
    assert place(judged(plain, fast, x)) == "gradient-differs with other weights"
    assert torch.equal(fast.weight, ones)
    assert place(judged(torch.mul, wrong, x, ones)) == "gradient-differs with other weights"


def test_a_weight_of_zeros_hides_no_error():
    def adding(sign):
        return custom(lambda x, bias: x + sign * bias, lambda gradient, *_: (gradient, gradient.sum(0)))

    zeros = torch.zeros(32, requires_grad=True)
    assert place(judged(torch.add, adding(1), X, zeros)) == "identical"
    assert place(judged(torch.add, adding(-1), X, zeros)) == "forward-differs with other weights"


def test_a_copy_of_a_weight_must_follow_its_updates():
    def packing(key):
        copies = {}

        def forward(self, x):
            packed = copies.setdefault((key(self.weight), x.dtype), self.weight.detach().clone())
            return F.linear(x, packed + (self.weight - self.weight.detach()))

        return linear(forward)

    assert place(judged(linear(), packing(lambda weight: weight._version), X)) == "identical"
    assert place(judged(linear(), packing(id), X)) == "forward-differs with other weights"
    with torch.no_grad():
        assert place(judged(linear(), packing(id), X)) == "identical"


def test_constant_weights_that_stay_are_named():
    with torch.no_grad():
        result = judged(scale(torch.mul), scale(lambda x, _: x * 1), X)
    assert "other values of weight" in [each["what"] for each in result["unjudged"]]


def test_the_backward_pass_must_not_read_the_latest_calls_state():
    kept = {}

    def forward(x):
        kept["slope"] = x.cos()
        return x.sin()

    result = judged(torch.sin, custom(forward, lambda gradient, _: gradient * kept["slope"]), X)
    assert place(result) == "gradient-differs" + OVERLAP


def test_a_gradient_must_be_added():
    def writing(adds):
        def forward(self, x):
            def backward(gradient, x, weight):
                before = self.weight.grad if adds and self.weight.grad is not None else 0
                self.weight.grad = before + gradient.T @ x
                return gradient @ weight, None

            return custom(F.linear, backward)(x, self.weight)

        return linear(forward)

    assert place(judged(linear(), writing(True), X)) in ("identical", "equivalent")
    assert place(judged(linear(), writing(False), X)).endswith(OVERLAP)


def test_overwriting_the_incoming_gradient_is_told():
    def notes(multiply):
        return " ".join(judged(torch.sin, custom(torch.sin, lambda given, x: multiply(given, x.cos())), X)["notes"])

    assert "overwrites the gradient" in notes(torch.Tensor.mul_)
    assert not notes(torch.mul)


def test_the_callers_autocast_keeps_no_casts_from_call_to_call():
    with torch.autocast("cpu", torch.bfloat16):
        assert place(judged(linear(), linear(lambda self, x: x @ self.weight.T), X)) in ("identical", "equivalent")
        wrong = judged(linear(), linear(lambda self, x: 1.05 * x @ self.weight.T), X)
    assert place(wrong) == "forward-differs"
