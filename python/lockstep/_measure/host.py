"""Brings tensors to the host, whole or as a sample."""

from collections.abc import Iterable

import torch

from .._torch.sharding import own_part, whole

Tensors = dict[str, torch.Tensor]


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A dense copy that later steps cannot change."""
    dense = whole(tensor.detach()).to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).to(
        "cpu", memory_format=torch.contiguous_format, copy=True
    )


def sample_of(tensors: Iterable[torch.Tensor], per_tensor: int) -> torch.Tensor:
    """Evenly spaced elements of up to 64 of them, on the host."""
    with torch._C.DisableTorchFunction():
        parts = [own_part(each).detach() for each in tensors]
        parts = [each for each in parts if type(each) is torch.Tensor and each.layout == torch.strided]
        flat = [each.real.flatten() for each in parts[:: len(parts) // 64 + 1]]
        spaced = [each[:: len(each) // per_tensor + 1].to("cpu", torch.float64) for each in flat]
        return torch.cat([torch.zeros(1, dtype=torch.float64, device="cpu"), *spaced]).nan_to_num(0, 0, 0)
