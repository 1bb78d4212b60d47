"""Tensors that are spread over ranks, as under FSDP2 and tensor parallelism."""

from typing import Any

import torch


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor. Importing that class would take a second."""
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> torch.Tensor:
    """All ranks of its mesh must ask at once."""
    if is_sharded(tensor) and own_part(tensor).device.type != tensor.device_mesh.device_type:
        tensor = tensor.to(tensor.device_mesh.device_type)  # it is offloaded, and NCCL takes nothing from the host
    gathered: torch.Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered.wait() if hasattr(gathered, "wait") else gathered


def own_part(tensor: Any) -> torch.Tensor:
    part: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return part


def assign(target: Any, values: torch.Tensor) -> None:
    """Every rank has all the values, and keeps its part."""
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, target.device_mesh, target.placements, src_data_rank=None)
    own_part(target).copy_(own_part(values))
