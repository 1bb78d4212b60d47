"""Tells whether tensors have the same bits."""

import hashlib
from collections.abc import Iterable

import torch

from .._torch.sharding import own_part


def digest(tensor: torch.Tensor) -> int:
    """Sixty-three bits that stand for a tensor's bytes."""
    data = tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return int.from_bytes(hashlib.sha256(data.data).digest()[:8], "little") >> 1


def same_bits(tensor: torch.Tensor, other: torch.Tensor | None) -> bool:
    if other is None or (tensor.dtype, tensor.shape) != (other.dtype, other.shape):
        return False
    bits = torch.int32 if tensor.element_size() == 4 else torch.uint8
    return torch.equal(tensor.reshape(-1).view(bits), other.reshape(-1).view(bits))


def fingerprint(parameters: Iterable[torch.Tensor]) -> list[int]:
    """The replay of a CUDA graph does not count up the version of a tensor that it writes to, so only the values can
    show an update."""
    return [
        digest(own_part(each).detach().sum(dtype=torch.promote_types(each.dtype, torch.float32))) for each in parameters
    ]
