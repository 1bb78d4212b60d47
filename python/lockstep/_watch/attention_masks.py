"""Reads the dropout mask of a fused attention kernel, which never stores it."""

from collections.abc import Callable
from typing import Any

import torch

KERNELS = tuple(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn"))


def mask_of(named: dict[str, Any], run_again: Callable[[dict[str, Any]], Any]) -> torch.Tensor:
    """The mask depends on the generator and the shapes alone. With equal scores, and one column of the values for each
    key, the result shows which of those keys were kept. So it takes a call for each head's width of keys."""
    value = named["value"]
    keys, width = value.shape[-2:]
    blank = {name: _zeros_as(named[name]) for name in ("query", "key", "attn_bias") if named.get(name) is not None}
    kept = []
    for first in range(0, keys, width):
        columns = value.new_zeros(value.shape)
        columns[..., first : first + width, :].diagonal(dim1=-2, dim2=-1).fill_(1)
        kept.append(run_again(named | blank | {"value": columns})[0][..., : keys - first] != 0)
    return torch.cat(kept, -1)


def _zeros_as(tensor: torch.Tensor) -> torch.Tensor:
    """The kernels demand aligned strides, which a bias has only as a part of a padded tensor."""
    reach = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.new_zeros(reach).as_strided(tensor.shape, tensor.stride())
