"""A residual flow whose branch gets no gradient on a DataParallel replica.

    python examples/python/flow.py plain traces/plain
    python examples/python/flow.py broken traces/broken
    ./lockstep compare traces/plain traces/broken

With `fixed` in place of `broken`, the two agree. The replicas are made as DataParallel makes them, but stay on the CPU.
"""

import copy
import sys
from typing import Any

import torch
from torch import nn

import lockstep

STEPS = 5


class SavesMemory(torch.autograd.Function):
    """Differentiates a block during the forward pass, and keeps only the gradients. All samples must weigh the same."""

    @staticmethod
    def forward(context: Any, branch: nn.Module, x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            y = x + branch(x)
            rows = [torch.autograd.grad(column.sum(), x, create_graph=True)[0] for column in y.unbind(1)]
            energy: torch.Tensor = y.square().sum(1) / 2 - torch.stack(rows, 1).det().abs().log()
            context.gradients = torch.autograd.grad(energy.sum(), (x, *weights))
        return energy.detach()

    @staticmethod
    def backward(context: Any, *incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *(gradient * incoming[0][0] for gradient in context.gradients)


class Flow(nn.Module):
    def __init__(self, fixed: bool) -> None:
        super().__init__()
        self.fixed = fixed
        self.log_scale = nn.Parameter(torch.zeros(2))
        self.branch = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.fixed:
            weights = [getattr(self.branch[layer], name) for layer in (0, 2) for name in ("weight", "bias")]
        else:
            weights = list(self.branch.parameters())  # the mistake: a replica has none
        energy: torch.Tensor = SavesMemory.apply(self.branch, x * self.log_scale.exp(), *weights)
        return energy - self.log_scale.sum()


def replica_of(module: nn.Module) -> nn.Module:
    """Its weights are copies in the graph, held as plain attributes."""
    replica = copy.copy(module)
    replica._parameters = {}
    replica._modules = {name: replica_of(child) for name, child in module.named_children()}
    for name, parameter in module.named_parameters(recurse=False):
        setattr(replica, name, parameter.clone())
    return replica


class FourReplicas(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([replica_of(self.module)(shard) for shard in x.chunk(4)])


def main(variant: str, folder: str) -> None:
    torch.manual_seed(0)
    flow = Flow(fixed=variant == "fixed").double()
    model = flow if variant == "plain" else FourReplicas(flow)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    with lockstep.record(model, optimizer, folder, STEPS):
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(torch.randn(32, 2, dtype=torch.float64) * 3).mean().backward()
            optimizer.step()


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("plain", "broken", "fixed"):
        sys.exit("usage: flow.py plain|broken|fixed FOLDER")
    main(*sys.argv[1:])
