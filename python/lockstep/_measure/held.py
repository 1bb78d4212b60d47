"""Tensors that another process holds. Each has a stand-in without values, which are read a piece at a time."""

from collections.abc import Iterator
from typing import Protocol

import torch

from .._torch.sharding import assign, is_sharded

# A piece stays in a processor's cache, or is worth the start of a kernel.
PIECE_ON_HOST, PIECE_ON_DEVICE = 1 << 18, 1 << 24
HOST = torch.device("cpu")


class Source(Protocol):
    @property
    def is_finite(self) -> bool:
        """Whether it is known to be."""

    @property
    def is_gone(self) -> bool:
        """So it is for a run that catches up with the others, and takes the steps on its way by itself."""

    def read(self, begin: int, into: torch.Tensor) -> None:
        """Fills a flat tensor with the elements from `begin` on."""


def stand_in(shape: list[int], dtype: torch.dtype, source: Source) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        tensor = torch.empty(shape, dtype=dtype, device="meta")
    vars(tensor)["source"] = source
    return tensor


def source_of(tensor: torch.Tensor) -> Source | None:
    return vars(tensor).get("source") if tensor.is_meta else None


def is_gone(tensor: torch.Tensor) -> bool:
    source = source_of(tensor)
    return source is not None and source.is_gone


def spans(size: int, device: torch.device, multiple: int = 1) -> Iterator[tuple[int, int]]:
    """The first element and the length of each piece."""
    piece = max(1, (PIECE_ON_HOST if device.type == "cpu" else PIECE_ON_DEVICE) // multiple) * multiple
    return ((begin, min(piece, size - begin)) for begin in range(0, size, piece))


def piece_of(tensor: torch.Tensor, begin: int, count: int, device: torch.device) -> torch.Tensor:
    """Of a contiguous tensor or a stand-in. It may be the tensor's own memory."""
    source = source_of(tensor)
    if source is None:
        return tensor.view(-1)[begin : begin + count].to(device)
    piece = torch.empty(count, dtype=tensor.dtype, device=device)
    source.read(begin, piece)
    return piece


def fetched(tensor: torch.Tensor, device: torch.device = HOST) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        return piece_of(tensor, 0, tensor.numel(), device).view(tensor.shape) if tensor.is_meta else tensor.to(device)


def pieces_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    device = HOST if tensor.is_meta else tensor.device
    return (piece_of(tensor, begin, count, device) for begin, count in spans(tensor.numel(), device))


def is_finite(tensor: torch.Tensor) -> bool:
    source = source_of(tensor)
    return (source is not None and source.is_finite) or all(each.isfinite().all() for each in pieces_of(tensor))


def load(target: torch.Tensor, values: torch.Tensor, factor: float = 1) -> None:
    source = source_of(values)
    if source is not None and source.is_gone:
        return
    if source is not None and factor == 1 and not is_sharded(target) and target.is_contiguous():
        source.read(0, target.view(-1))
    else:
        whole = values if source is None else fetched(values, target.device)
        assign(target, whole if factor == 1 else whole * factor)
