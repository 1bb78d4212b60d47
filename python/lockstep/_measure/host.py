"""Copies tensors, whole or as a sample: to the host, or within their device in a run that holds them there."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from .._torch.sharding import own_part, whole
from .held import HOST
from .sums import is_plain

Tensors = dict[str, torch.Tensor]


FREE_SHARE = 0.6  # of a GPU's memory, which copies leave to the trainings
MOST_DRAWN, DRAWN_FOR_MORE = 1 << 20, 65_537


@dataclass
class _Keeping:
    fewest: float = float("inf")  # the elements of a tensor that is held where it is


_keeping = _Keeping()


def keep_in_place(undo: ExitStack, fewest: int) -> None:
    undo.callback(setattr, _keeping, "fewest", _keeping.fewest)
    _keeping.fewest = fewest


def is_sizeable(tensor: torch.Tensor, fewest: float) -> bool:
    return tensor.numel() >= fewest and tensor.is_floating_point() and tensor.element_size() > 1


def place_for(tensor: torch.Tensor) -> torch.device:
    """Where a copy of it is to be."""
    if not tensor.is_cuda or not is_sizeable(tensor, _keeping.fewest):
        return HOST
    free, total = torch.cuda.mem_get_info(tensor.device)
    return tensor.device if free - tensor.nbytes > FREE_SHARE * total else HOST


def _copied(tensor: torch.Tensor, place: Callable[[torch.Tensor], torch.device]) -> torch.Tensor:
    dense = whole(tensor.detach()).to_dense()
    real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
    return real.to(place(real), memory_format=torch.contiguous_format, copy=True)


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A dense copy that later steps cannot change."""
    return _copied(tensor, place_for)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    return _copied(tensor, lambda _: HOST)


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """As `copy_of`, but it may be the training's own memory, which holds only until that goes on."""
    if not (is_plain(tensor) and is_sizeable(tensor, _keeping.fewest) and tensor.is_contiguous()):
        return copy_of(tensor)
    alias = tensor.detach()
    vars(alias)["is_lent"] = True
    return alias


def is_lent(tensor: torch.Tensor) -> bool:
    return "is_lent" in vars(tensor)


def owned(tensors: Tensors) -> Tensors:
    return {key: copy_of(each) if is_lent(each) else each for key, each in tensors.items()}


def drawn_like(tensor: torch.Tensor, draw: Callable[[torch.Size], torch.Tensor]) -> torch.Tensor:
    """The host's random numbers, which every device then shares. For a large tensor they repeat, to save time."""
    size = tensor.numel()
    if size <= MOST_DRAWN:
        return draw(tensor.shape).to(tensor.device)
    table = draw(torch.Size([DRAWN_FOR_MORE])).to(tensor.device)
    return table.repeat(size // DRAWN_FOR_MORE + 1)[:size].view(tensor.shape)


def sample_of(tensors: Iterable[torch.Tensor], per_tensor: int) -> torch.Tensor:
    """Evenly spaced elements of up to 64 of them, on the host."""
    with torch._C.DisableTorchFunction():
        parts = [own_part(each).detach() for each in tensors]
        parts = [each for each in parts if type(each) is torch.Tensor and each.layout == torch.strided]
        flat = [each.real.flatten() for each in parts[:: len(parts) // 64 + 1]]
        spaced = [each[:: len(each) // per_tensor + 1].to("cpu", torch.float64) for each in flat]
        return torch.cat([torch.zeros(1, dtype=torch.float64, device="cpu"), *spaced]).nan_to_num(0, 0, 0)
