"""Products in FP8, against a reference that has none."""

from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import Apply
from support import outcome
from torch import nn

import lockstep

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def quantised(matrix, dtype, stale=1):
    top = torch.finfo(dtype).max
    scale = matrix.abs().max().float() / top * stale
    return (matrix.float() / scale).clamp(-top, top).to(dtype), scale


def scaled(left, right, left_dtype, layer):
    (a, of_a), (b, of_b) = quantised(left, left_dtype, layer.stale), quantised(right, E4M3)
    if layer.emulates:
        return ((a.float() * of_a * layer.factor) @ (b.float() * of_b)).bfloat16()
    return torch._scaled_mm(a.contiguous(), b.T.contiguous().T, of_a * layer.factor, of_b, out_dtype=torch.bfloat16)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, layer):
        ctx.save_for_backward(x, weight)
        ctx.layer = layer
        return scaled(x.flatten(0, -2), weight.T, E4M3, layer).unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx, gradient):
        (x, weight), rows = ctx.saved_tensors, gradient.flatten(0, -2)
        of_x = scaled(rows, weight, E5M2, ctx.layer).view(x.shape)
        return of_x, scaled(rows.T, x.flatten(0, -2), E5M2, ctx.layer), None


@dataclass(frozen=True)
class Scaling:
    emulates: bool = False
    stale: float = 1
    factor: float = 1


class Linear8(nn.Linear):
    scaling = None

    def forward(self, x):
        if self.scaling is None:
            return super().forward(x)
        return Product.apply(x, self.weight, self.scaling) + self.bias.bfloat16()


class Leak(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 0.05 * gradient.roll(1, -1)


@dataclass
class Training:
    scaling: Scaling | None = None
    wrong: tuple = ()  # for the scaling of the second layer in FP8
    between: object = torch.clone
    backend: str | None = None
    mixed: bool = True

    def __call__(self):
        torch.manual_seed(0)
        first, second = Linear8(128, 256), Linear8(256, 128)
        between = Apply(lambda x: F.gelu(self.between(x)))
        model = nn.Sequential(nn.Linear(32, 128), nn.LayerNorm(128), first, between, second, nn.Linear(128, 4))
        if self.scaling is not None:
            first.scaling, second.scaling = self.scaling, replace(self.scaling, **dict(self.wrong))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        model = torch.compile(model, backend=self.backend, fullgraph=True) if self.backend else model
        for x in torch.randn(2, 4, 16, 32):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=self.mixed):
                loss = F.mse_loss(model(x).float(), x[..., :4].sin())
            loss.backward()
            optimizer.step()


KINDS = {
    "scaled": Training(Scaling()),
    "emulated": Training(Scaling(emulates=True)),
    "compiled": Training(Scaling(), backend="aot_eager"),
}
SLOW = {
    "inductor": Training(Scaling(), backend="inductor"),
    "inductor-emulated": Training(Scaling(emulates=True), backend="inductor"),
}
each_kind = pytest.mark.parametrize(
    "fast",
    [pytest.param(one, id=name, marks=[pytest.mark.slow] * (name in SLOW)) for name, one in (KINDS | SLOW).items()],
)


def judged(fast):
    return lockstep.diff(Training(mixed=False), fast, 2, speed=False)


@each_kind
def test_a_pass_has_one_figure_for_fp8_and_one_for_the_rest(fast):
    result = judged(fast)
    assert "in the products of FP8" in str(result)
    result = result.to_dict()
    assert outcome(result) == "pass"
    assert result["working_resolution"] < 1.1 * judged(Training()).to_dict()["working_resolution"]
    assert 0.1 < result["fp8_resolution"] < 0.25
    listed = {entry["what"] for entry in result["unjudged"] if entry["kind"] == "fp8"}
    assert {"grad/2.weight", "grad/4.weight"} <= listed
    assert not listed & {"grad/0.weight", "grad/5.weight"}


@each_kind
@pytest.mark.parametrize(
    ("changes", "layer"),
    [
        ({"wrong": [("factor", 1.03)]}, "4"),
        ({"wrong": [("stale", 0.25)]}, "4"),
        ({"wrong": [("stale", 2e4)]}, "4"),
        ({"between": Leak.apply}, "2"),
    ],
    ids=["factor", "saturates", "underflows", "leak"],
)
def test_an_error_is_located(fast, changes, layer):
    assert judged(replace(fast, **changes)).to_dict()["first"]["layer"] == layer


def test_fp8_in_the_reference_alone_excuses_nothing():
    result = lockstep.diff(KINDS["scaled"], Training(between=Leak.apply), 2, speed=False).to_dict()
    assert result["verdict"] == "inconclusive"


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, matrix):
        values, scale = quantised(matrix, E4M3)
        return (values.float() * scale).to(matrix.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_operands_may_be_rounded_before_the_product_and_a_scale_kept_in_a_buffer(monkeypatch):
    make = Linear8.__init__

    def make_with_buffer(layer, *sizes):
        make(layer, *sizes)
        layer.register_buffer("largest", torch.zeros(()))

    def forward(layer, x):
        layer.largest.copy_(x.detach().abs().max())
        return F.linear(Rounded.apply(x), Rounded.apply(layer.weight), layer.bias)

    def train(fast):
        with monkeypatch.context() as patch:
            patch.setattr(Linear8, "__init__", make_with_buffer)
            patch.setattr(Linear8, "forward", forward)
            fast()

    result = judged(partial(train, Training())).to_dict()
    assert (outcome(result), result["fp8_resolution"] < 0.2) == ("pass", True)
    assert judged(partial(train, Training(between=Leak.apply))).to_dict()["first"]["layer"] == "2"
