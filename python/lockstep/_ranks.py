"""The processes that record one trace together. The first writes it."""

import gc
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ._files import Tensors, digest

Value = TypeVar("Value")


def _wrapper_of(model: object) -> DistributedDataParallel | None:
    if not isinstance(model, torch.nn.Module):
        return None
    inside = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
    around = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    return inside[0] if inside else next((each for each in around if model in each.modules()), None)


class Ranks:
    def __init__(self, model: object, parameters: Iterable[torch.Tensor], distributed: bool | None) -> None:
        running = dist.is_available() and dist.is_initialized()
        if distributed and not running:
            raise ValueError("distributed=True needs torch.distributed.init_process_group first")
        wrapper = _wrapper_of(model) if running and distributed is not False else None
        self._group: Any = wrapper.process_group if wrapper is not None else None
        self._shares_buffers = wrapper is not None and bool(wrapper.broadcast_buffers)
        self._gpu = next((each.device for each in parameters if each.device.type == "cuda"), None)
        together = wrapper is not None or bool(distributed)
        self.rank: int = dist.get_rank(self._group) if together else 0
        self.size: int = dist.get_world_size(self._group) if together else 1

    def from_first(self, value: Value) -> Value:
        held = [value]
        if self.size > 1:
            with self._on_own_gpu():
                dist.broadcast_object_list(held, group=self._group, group_src=0)
        return held[0]

    def to_first(self, value: Value) -> list[Value]:
        """Every rank's value on the first, and none on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] | None = [None] * self.size if self.rank == 0 else None
        with self._on_own_gpu():
            dist.gather_object(value, values, group=self._group, group_dst=0)
        return values or []

    def replicas(self, state: Tensors) -> Tensors:
        """On the first rank, whatever state another has that is not the same bit for bit."""
        if self.size == 1:
            return {}
        # DDP overwrites the other ranks' buffers before it next uses them.
        own = {
            key: digest(tensor)
            for key, tensor in state.items()
            if not (self._shares_buffers and key.startswith("buffer/"))
        }
        first = self.from_first(own)
        apart = {
            f"replica/{self.rank}/{key}": state.get(key, torch.empty(0))
            for key in own | first
            if own.get(key) != first.get(key)
        }
        return {key: tensor for each in self.to_first(apart) for key, tensor in each.items()}

    def _on_own_gpu(self) -> AbstractContextManager[object]:
        """NCCL sends objects through the current GPU. Without torch.cuda.set_device, that is the first on all ranks."""
        return nullcontext() if self._gpu is None else torch.cuda.device(self._gpu)
