"""DeepSpeed's ZeRO, which says itself where each parameter lies in its flat buffers."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._measure.host import Tensors
from .flat_buffers import FlatBuffer, Fragment


def buffers_of_zero(engine: nn.Module, parameters: Tensors) -> list[FlatBuffer]:
    """None, unless this is DeepSpeed's engine with ZeRO."""
    zero: Any = vars(engine).get("optimizer")
    if not any(hasattr(zero, name) for name in ("fp32_partitioned_groups_flat", "bit16_groups", "bf16_groups")):
        return []
    if any(each.dtype == torch.float16 for each in parameters.values()):
        raise ValueError("DeepSpeed's own loss scaling cannot be recorded; train in bfloat16 or float32")
    if any(getattr(each, "allreduce", True) is False for each in parameters.values()):
        raise ValueError("DeepSpeed's experts cannot be recorded, since each rank has others under the same names")
    names = {id(each): name for name, each in parameters.items()}
    layout = _dealt_out if hasattr(zero, "fp32_partitioned_groups_flat") else _end_to_end
    return [
        FlatBuffer(own, group, {names[id(each)]: fragment for each, fragment in fragments}, True, zero.dp_process_group)
        for own, group, fragments in layout(zero)
    ]


Layout = Iterator[tuple[torch.Tensor, dict[str, Any], list[tuple[torch.Tensor, Fragment]]]]


def _end_to_end(zero: Any) -> Layout:
    """In stages 1 and 2 a rank has one slice of each group."""

    def fragment(parameter: Any) -> Fragment:
        if (mapping := parameter._hp_mapping) is None:
            return Fragment(parameter.shape, 0, 0, 0)
        address = mapping.lp_fragment_address
        return Fragment(parameter.shape, mapping.hp_fragment_address.start, address.start, address.numel)

    members = zero.bit16_groups if hasattr(zero, "bit16_groups") else zero.bf16_groups
    for group, parameters in zip(zero.optimizer.param_groups, members, strict=True):
        yield group["params"][0], group, [(each, fragment(each)) for each in parameters]


def _dealt_out(zero: Any) -> Layout:
    """In stage 3 it has one slice of each parameter."""

    def fragment(parameter: Any) -> Fragment:
        _, place, share = zero.grad_position[zero.get_param_id(parameter)]
        first = min(share * dist.get_rank(zero.dp_process_group), parameter.ds_numel)
        return Fragment(parameter.ds_shape, place, first, min(share, parameter.ds_numel - first))

    for number, own in enumerate(zero.fp32_partitioned_groups_flat):
        group = zero.optimizer.param_groups[zero.sub_group_to_group_id[number]]
        yield own, group, [(each, fragment(each)) for each in zero.fp16_groups[number]]
