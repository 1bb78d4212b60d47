"""Gradient accumulation that trains on another loss than the whole batch does.

    lockstep diff 'python accumulate.py plain' 'python accumulate.py broken'

With `fixed` in place of `broken`, the two agree.
"""

import sys

import torch
from torch import nn
from torch.nn.functional import cross_entropy

PADDING = -100  # the label that cross_entropy ignores


def main(variant: str) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 32), nn.LayerNorm(32), nn.Linear(32, 50))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(100):
        tokens = torch.randint(50, (16, 24))
        lengths = torch.randint(2, 25, (16, 1))
        labels = torch.where(torch.arange(24) < lengths, (tokens + 1) % 50, PADDING)
        optimizer.zero_grad()
        parts = 1 if variant == "plain" else 4
        total = 0.0
        for x, y in zip(tokens.chunk(parts), labels.chunk(parts), strict=True):
            logits = model(x).transpose(1, 2)
            if variant == "fixed":
                loss = cross_entropy(logits, y, reduction="sum") / (labels != PADDING).sum()
            else:
                loss = cross_entropy(logits, y) / parts
            loss.backward()
            total += loss.item()
        optimizer.step()
    print(f"loss {total:.4f}")


if __name__ == "__main__":
    if sys.argv[1:] not in (["plain"], ["broken"], ["fixed"]):
        sys.exit("usage: accumulate.py plain|broken|fixed")
    main(sys.argv[1])
