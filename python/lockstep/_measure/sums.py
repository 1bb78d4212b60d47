"""Reduces tensors on their own device, without waiting for it."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from .._torch.sharding import own_part

MOST_COLUMNS = 1024  # of a sample's input
GOLDEN_ANGLE = 2.399963


def is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(tensor))
    )


def norms_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Of this rank's parts: a vector for each device and dtype."""
    alike = defaultdict(list)
    for part in filter(is_plain, map(own_part, tensors)):
        if part.element_size() > 1:  # eight bits have no norm
            alike[part.device, part.dtype].append(part.detach())
    return [torch.stack(torch._foreach_norm(parts)) for parts in alike.values()]


def count_non_finite(tensors: Iterable[torch.Tensor]) -> int:
    return sum(int((~norms.isfinite()).sum()) for norms in norms_of(tensors))


def projected_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The sum and the sum of squares of one number for each row. They add up over shards, in any order of the rows."""
    rows = tensor.detach().real.reshape(len(tensor), -1)
    columns = rows[:, :: (rows.shape[1] // MOST_COLUMNS) | 1].double().nan_to_num(0, 0, 0)
    numbers = columns @ (GOLDEN_ANGLE * torch.arange(columns.shape[1], dtype=torch.float64, device=rows.device)).cos()
    return torch.stack([numbers.sum(), numbers.square().sum()])
