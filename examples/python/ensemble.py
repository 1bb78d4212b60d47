"""An ensemble that stops learning under vmap.

    python examples/python/ensemble.py loop traces/loop
    python examples/python/ensemble.py broken traces/broken
    ./lockstep compare traces/loop traces/broken

With `fixed` in place of `broken`, the two agree.
"""

import sys

import torch
from torch import nn
from torch.func import functional_call, stack_module_state

import lockstep

STEPS = 5


def main(variant: str, folder: str) -> None:
    torch.manual_seed(0)
    members = [nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()) for _ in range(8)]
    stack, _ = stack_module_state(list(members))

    def loss_of(weights: dict[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = functional_call(members[0], weights, x)
        return output.mean()

    if variant == "fixed":
        optimizer = torch.optim.Adam(stack.values(), lr=0.05)
        recording = lockstep.record(stack, optimizer, folder, STEPS, stacked=True)
    else:
        # Right for the loop. Under vmap it is the mistake: the stack is a copy, and takes all the gradient.
        optimizer = torch.optim.Adam(nn.ModuleList(members).parameters(), lr=0.05)
        recording = lockstep.record(members, optimizer, folder, STEPS)

    with recording:
        for _ in range(STEPS):
            x = torch.rand(32, 2) * 2 - 1
            if variant == "loop":
                losses = torch.stack([member(x).mean() for member in members])
            else:
                losses = torch.vmap(loss_of, in_dims=(0, None))(stack, x)
            optimizer.zero_grad()
            losses.sum().backward()
            optimizer.step()


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("loop", "broken", "fixed"):
        sys.exit("usage: ensemble.py loop|broken|fixed FOLDER")
    main(*sys.argv[1:])
