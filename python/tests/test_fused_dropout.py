"""Attention's dropout in a fused kernel, re-enacted on a CPU through the operator that CUDA uses."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from support import outcome
from torch import nn

import lockstep


def attend(query, key, value, rate, seed):
    weights = (query.float() @ key.float().mT / query.shape[-1] ** 0.5).softmax(-1)
    kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(seed)) > rate
    return ((weights * kept / (1 - rate)) @ value.float()).to(query.dtype)


@pytest.fixture
def kernel():
    """Its seed comes from PyTorch's generator, by no operator."""
    faults = {"seed": 0}

    def forward(query, key, value, bias, keeps_sums, rate=0.0, is_causal=False, scale=None):
        generator = torch.Generator()
        generator.set_state(torch.get_rng_state())
        seed = torch.randint(2**31, (), generator=generator)
        torch.set_rng_state(generator.get_state())
        return attend(query, key, value, rate, int(seed)), query.new_empty(0), seed, seed.clone()

    def backward(gradient, query, key, value, bias, output, sums, seed, offset, rate, *_, **__):
        included, excluded = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU),
        )
        with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
            given = [each.detach().requires_grad_() for each in (query, key, value)]
            result = attend(*given, rate, int(seed) + faults["seed"])
            return *torch.autograd.grad(result, given, gradient), None

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
        yield faults


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.qkv, self.out = fused, nn.Linear(16, 96), nn.Linear(32, 16)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        if self.fused and heads.dtype != torch.float64:
            attended = torch._scaled_dot_product_efficient_attention(*heads, None, True, 0.2)[0]
        else:
            attended = F.scaled_dot_product_attention(*heads, dropout_p=0.2)
        return self.out(F.dropout(attended.transpose(1, 2).flatten(2), 0.1))


@dataclass
class Training:
    fused: bool

    def __call__(self):
        torch.manual_seed(0)
        model = Attention(self.fused)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        for x in torch.randn(12, 4, 40, 16):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=self.fused):
                loss = F.mse_loss(model(x).float(), x.sin())
            loss.backward()
            optimizer.step()


def test_the_reference_gets_the_mask_and_the_kernel_stays(kernel):
    result = lockstep.diff(Training(False), Training(True), 2).to_dict()
    assert outcome(result) == "pass"
    assert result["working_resolution"] < 0.05
    assert not {entry["kind"] for entry in result["unjudged"]} & {"attention", "timing"}


def test_another_mask_in_the_backward_pass_diverges(kernel):
    kernel["seed"] = 1
    result = lockstep.diff(Training(False), Training(True), 2, speed=False).to_dict()
    assert (outcome(result), result["first"]["layer"]) == ("gradient-differs at step 0", "qkv")
