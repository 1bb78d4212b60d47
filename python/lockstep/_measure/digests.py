"""Tells whether tensors have the same bits."""

import hashlib
from collections.abc import Iterable

import torch

from .._torch.sharding import own_part
from .held import HOST, is_gone, piece_of, source_of, spans


def digest(tensor: torch.Tensor) -> int:
    """Sixty-three bits that stand for a tensor's bytes."""
    data = tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return int.from_bytes(hashlib.sha256(data.data).digest()[:8], "little") >> 1


def same_bits(tensor: torch.Tensor, other: torch.Tensor | None) -> bool:
    if other is None or (tensor.dtype, tensor.shape) != (other.dtype, other.shape):
        return False
    if tensor.is_meta and source_of(tensor) == source_of(other):
        return True
    if is_gone(tensor) or is_gone(other):
        return False
    bits = {8: torch.int64, 4: torch.int32, 2: torch.int16}.get(tensor.element_size(), torch.uint8)
    device, both = HOST if tensor.is_meta else tensor.device, (tensor.contiguous(), other.contiguous())
    return all(
        torch.equal(*(piece_of(each, *span, device).view(bits) for each in both))
        for span in spans(tensor.numel(), device)
    )


def fingerprint(parameters: Iterable[torch.Tensor]) -> list[int]:
    """The replay of a CUDA graph does not count up the version of a tensor that it writes to, so only the values can
    show an update."""
    sums = [own_part(each).detach().sum(dtype=torch.promote_types(each.dtype, torch.float32)) for each in parameters]
    found: dict[int, int] = {}
    for kind in {(each.device, each.dtype) for each in sums}:  # one wait for each device
        places = [place for place, each in enumerate(sums) if (each.device, each.dtype) == kind]
        found.update(zip(places, map(digest, torch.stack([sums[place] for place in places]).cpu()), strict=True))
    return [found[place] for place in range(len(sums))]
