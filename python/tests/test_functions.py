"""Cuts at autograd functions, and at experts that gather their tokens."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from loops import steeper
from support import outcome
from torch import nn

import lockstep


class Norm(torch.autograd.Function):
    """Like a Triton kernel, it takes addresses, and computes in float32 whatever it is given."""

    @staticmethod
    def forward(ctx, x, weight, factors):
        assert x.data_ptr()
        ctx.save_for_backward(x, weight)
        ctx.factors = factors
        return factors[0] * F.rms_norm(x.type(torch.FloatTensor), [32], weight.type(torch.FloatTensor), 1e-6).to(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x, weight = (each.detach().requires_grad_() for each in ctx.saved_tensors)
            result = F.rms_norm(x.to(weight), [32], weight, 1e-6)
            of_x, of_weight = torch.autograd.grad(result, [x, weight], gradient.to(result))
        return of_x * ctx.factors[1], of_weight, None


class Head(torch.autograd.Function):
    """It has no float64, and no logits that outlive it."""

    @staticmethod
    def forward(ctx, hidden, weight, labels, factor):
        {torch.float32: 0, torch.bfloat16: 1}[weight.dtype]
        logits = (hidden @ weight.T).float()
        slope = (logits.softmax(-1) - F.one_hot(labels, len(weight))) / len(labels)
        ctx.save_for_backward((slope @ weight).to(hidden) * factor, (slope.T @ hidden.float()).float())
        return F.cross_entropy(logits, labels)

    @staticmethod
    def backward(ctx, gradient):
        return *(each * gradient for each in ctx.saved_tensors), None, None


class Model(nn.Module):
    def __init__(self, training):
        super().__init__()
        self.how = training
        self.first, self.norm, self.router = nn.Linear(8, 32), nn.RMSNorm(32, 1e-6), nn.Linear(32, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 32)) for _ in range(4))
        self.head = nn.Linear(32, 50, bias=False)

    def mix(self, x):
        odds, chosen = self.router(x).float().softmax(-1).topk(2)
        gates = torch.zeros(*x.shape[:-1], 4, dtype=odds.dtype).scatter(-1, chosen, odds)
        if not self.how.fused:
            return x + sum(gates[..., [index]] * expert(x) for index, expert in enumerate(self.experts))
        y = x = x.flatten(0, 1)
        for index, (up, activation, down) in enumerate(self.experts):
            rows = gates.flatten(0, 1)[:, index].nonzero()[:, 0].flip(0)
            hidden = steeper(activation(up(x[rows])), self.how.factor("expert", index == 2))
            y = y.index_add(0, rows, (gates.flatten(0, 1)[rows, index, None] * down(hidden)).to(y))
        return y

    def forward(self, x, labels):
        x = self.first(x)
        if not self.how.fused:
            return F.cross_entropy(self.head(self.mix(self.norm(x))).flatten(0, 1), labels.flatten())
        x = Norm.apply(x, self.norm.weight, [self.how.factor("norm"), self.how.factor("norm's gradient")])
        return Head.apply(self.mix(x), self.head.weight, labels.flatten(), self.how.factor("head"))


@dataclass
class Training:
    fused: bool = False
    wrong: str = ""

    def factor(self, place, here=True):
        return 1.02 if here and place == self.wrong else 1

    def __call__(self):
        torch.manual_seed(0)
        model = Model(self)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        for x in torch.randn(2, 8, 32, 8):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=self.fused):
                loss = model(x, (x[..., 0].abs() * 10).long())
            loss.backward()
            optimizer.step()


def test_correct_kernels_pass_sharply_and_get_the_logic_check():
    result = lockstep.diff(Training(), Training(fused=True), 2, speed=False).to_dict()
    assert outcome(result) == "pass"
    assert result["working_resolution"] < 0.03
    logic = next(check for check in result["checks"] if check["name"] == "logic")
    assert (logic["verdict"], logic["precision"]) == ("equivalent", "float32")


@pytest.mark.parametrize(
    ("wrong", "tensor"),
    [
        ("norm", "cut/norm.weight/function/0/out"),
        ("norm's gradient", "cut/norm.weight/function/0/in.grad"),
        ("expert", "cut/experts.2.0.weight/matmul/0/out+1.grad"),
        ("head", "cut/experts.3.2.weight/matmul/0/out+1.grad"),
    ],
)
def test_an_error_is_located(wrong, tensor):
    fast = replace(Training(), fused=True, wrong=wrong)
    assert lockstep.diff(Training(), fast, 2, speed=False, logic=False).to_dict()["first"]["tensor"] == tensor
