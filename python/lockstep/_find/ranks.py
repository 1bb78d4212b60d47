"""The processes that record one trace together. The first writes it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._measure.digests import digest, same_bits
from .._measure.host import Tensors
from .._torch.sharding import is_sharded
from .census import MODULE, SAMPLER, SHARDING, STAGE, instances

Value = TypeVar("Value")


def _wrapper_of(model: object) -> DistributedDataParallel | None:
    if not isinstance(model, torch.nn.Module):
        return None
    inside = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
    around = () if inside else [each for each in instances(MODULE) if isinstance(each, DistributedDataParallel)]
    return inside[0] if inside else next((each for each in around if model in each.modules()), None)


def _data_shards(parameters: list[Any], wrapper: DistributedDataParallel | None, size: int) -> int:
    """How many ranks take other samples, and average their gradients."""
    if size == 1 or wrapper is not None:
        return 1 if size == 1 or wrapper is None else int(dist.get_world_size(wrapper.process_group))
    for group in instances(SHARDING):
        return int(group.mesh_info.mesh.size())
    return 1 if instances(STAGE) or any(map(is_sharded, parameters)) else size


class Ranks:
    def __init__(
        self, model: object, parameters: Iterable[torch.Tensor], distributed: bool | None, all_train: bool
    ) -> None:
        """With `all_train`, the processes are one training unless the script says otherwise."""
        parameters = list(parameters)
        running = dist.is_available() and dist.is_initialized()
        if distributed and not running:
            raise ValueError("distributed=True needs torch.distributed.init_process_group first")
        wrapper = _wrapper_of(model) if running and distributed is not False else None
        everyone = running and distributed is not False and (all_train or any(map(is_sharded, parameters)))
        self._group: Any = wrapper.process_group if wrapper is not None and not everyone else None
        self._partitioned = everyone  # a rank may lack some of the state
        self._shares_buffers = wrapper is not None and bool(wrapper.broadcast_buffers)
        self._gpu = next((each.device for each in parameters if each.device.type == "cuda"), None)
        together = wrapper is not None or bool(distributed) or everyone
        self.rank: int = dist.get_rank(self._group) if together else 0
        self.size: int = dist.get_world_size(self._group) if together else 1
        self.shards = _data_shards(parameters, wrapper, self.size)
        self.deals = self.size > 1 and bool(instances(SAMPLER))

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

    def anywhere(self, fact: bool) -> bool:
        return self.from_first(any(self.to_first(fact)))

    def gradients_of_others(self, gradients: Tensors) -> Tensors:
        """As `replicas`. Under DistributedDataParallel alone, the first rank's stand for all."""
        return self.replicas(gradients) if self._partitioned else {}

    def replicas(self, state: Tensors) -> Tensors:
        """On the first rank, whatever state another has that is not the same bit for bit, or that the first lacks."""
        if self.size == 1:
            return {}
        # DDP overwrites the other ranks' buffers before it next uses them.
        own = {
            key: digest(tensor)
            for key, tensor in state.items()
            if not (self._shares_buffers and key.startswith("buffer/"))
        }
        first = self.from_first(own)
        apart = {key: state.get(key, torch.empty(0)) for key in own | first if own.get(key) != first.get(key)}
        if self._partitioned:
            apart = {key: tensor for key, tensor in apart.items() if key in own}
            apart |= {key: state[key] for key in self._lacking_on_first(state) if key not in own}
        found: Tensors = {}
        for rank, theirs in enumerate(self.to_first(apart)):
            for key, tensor in theirs.items():
                if self._partitioned and key not in state and key not in found:
                    found[key] = tensor
                elif not same_bits(tensor, found.get(key)):
                    found[f"replica/{rank}/{key}"] = tensor
        return found

    def _lacking_on_first(self, tensors: Tensors) -> list[str]:
        first = self.from_first(set(tensors))
        return [key for key in tensors if key not in first]

    def _on_own_gpu(self) -> AbstractContextManager[object]:
        """NCCL sends objects through the current GPU. Without torch.cuda.set_device, that is the first on all ranks."""
        return nullcontext() if self._gpu is None else torch.cuda.device(self._gpu)
