"""Compares whole numbers. They have no rounding to measure, so one may differ only if rounding can flip it."""

from collections.abc import Callable
from typing import Any

import torch

from .._measure.host import Tensors
from .arguments import is_real

MOST_PROBES = 24
FEW_VALUES = 3  # an element that takes no more in all probes has shown what it can be
FEWEST_STRANGE = 3

Probe = Callable[[int], Tensors]  # the reference's results on arguments that are moved by a rounding


def take_whole_numbers(records: list[Tensors], probe: Probe | None) -> list[dict[str, Any]]:
    """Out of the truth, the reference's results and the candidate's, in that order."""
    counts = []
    for key, own in list(records[1].items()):
        theirs, truth = records[2].get(key), records[0].get(key, own)
        if own.is_floating_point() or theirs is None or theirs.shape != own.shape:
            for record in records:
                if key in record and not is_real(record[key]):
                    record[key] = record[key].float()
            continue
        for record in records:
            record.pop(key, None)
        theirs, truth = theirs.to(own.device), truth if truth.shape == own.shape else own
        differs = theirs != own
        wrong = differs & (theirs != truth)
        if probe is not None and wrong.any():
            wrong = _unexplained(key, own, theirs, wrong, probe)
        count = {"key": key, "elements": own.numel(), "differ": int(differs.sum()), "wrong": int(wrong.sum())}
        if wrong.any():
            index = wrong.nonzero()[0].tolist()
            count["first"] = (
                f"{index or 'It'} is {theirs[tuple(index)].item()}, and should be {own[tuple(index)].item()}"
            )
        counts.append(count)
    return counts


def _unexplained(key: str, own: torch.Tensor, theirs: torch.Tensor, open_: torch.Tensor, probe: Probe) -> torch.Tensor:
    values, seen = theirs[open_].double(), own[open_].double()[None]
    repeats = _repeats(theirs) & ~_repeats(own).any()
    for number in range(MOST_PROBES):
        if (seen == values).any(0).all() and not repeats.any():
            break
        if (moved := probe(number).get(key, own)).shape == own.shape:
            seen = torch.cat([seen, moved[open_].double()[None]])
            repeats &= ~_repeats(moved).any()
    seen = seen.sort(0).values
    distinct, spread = 1 + (seen.diff(dim=0) != 0).sum(0), seen[-1] - seen[0]
    is_far = (values < seen[0] - spread) | (values > seen[-1] + spread)
    strange = ~(seen == values).any(0) & ((distinct <= FEW_VALUES) | is_far)
    # The probes may miss one way to break a tie, but not most.
    are_many = int(strange.sum()) >= max(FEWEST_STRANGE, len(values) // 2 + 1)
    wrong = open_.clone()
    wrong[open_] = (distinct == 1) | (strange & are_many)
    return wrong | (open_ & repeats)


def _repeats(tensor: torch.Tensor) -> torch.Tensor:
    """The places in the rows that hold a value twice, as no choice of the top few does."""
    if tensor.dim() < 2:
        return torch.zeros_like(tensor, dtype=torch.bool)
    return (tensor.double().sort(-1).values.diff() == 0).any(-1, True).expand(tensor.shape)
