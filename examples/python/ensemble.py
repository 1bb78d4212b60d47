"""An ensemble that stops learning under vmap.

    lockstep diff 'python ensemble.py loop' 'python ensemble.py broken'

With `fixed` in place of `broken`, the two agree.
"""

import sys

import torch
from torch import nn
from torch.func import functional_call, stack_module_state


def main(variant: str) -> None:
    torch.manual_seed(0)
    members = [nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()) for _ in range(8)]
    stack, _ = stack_module_state(list(members))

    def loss_of(weights: dict[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = functional_call(members[0], weights, x)
        return output.mean()

    # The members' parameters are right for the loop. Under vmap they are the mistake: the stack is a copy of them.
    optimizer = torch.optim.Adam(stack.values() if variant == "fixed" else nn.ModuleList(members).parameters(), lr=0.05)
    for _ in range(100):
        x = torch.rand(32, 2) * 2 - 1
        if variant == "loop":
            losses = torch.stack([member(x).mean() for member in members])
        else:
            losses = torch.vmap(loss_of, in_dims=(0, None))(stack, x)
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()
    print(f"loss {losses.mean():.4f}")


if __name__ == "__main__":
    if sys.argv[1:] not in (["loop"], ["broken"], ["fixed"]):
        sys.exit("usage: ensemble.py loop|broken|fixed")
    main(sys.argv[1])
