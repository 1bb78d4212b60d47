"""A residual flow whose branch gets no gradient under DataParallel.

    lockstep diff 'python flow.py plain' 'python flow.py broken'

With `fixed` in place of `broken`, the two agree.
"""

import sys
from typing import Any

import torch
from replicas import data_parallel
from torch import nn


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


def main(variant: str) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    flow = Flow(fixed=variant == "fixed").to(device)
    model = flow if variant == "plain" else data_parallel(flow)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(100):
        optimizer.zero_grad()
        loss = model(3 * torch.randn(32, 2).to(device)).mean()
        loss.backward()
        optimizer.step()
    print(f"loss {loss:.4f}")


if __name__ == "__main__":
    if sys.argv[1:] not in (["plain"], ["broken"], ["fixed"]):
        sys.exit("usage: flow.py plain|broken|fixed")
    main(sys.argv[1])
