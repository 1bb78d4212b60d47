"""Tensors whose elements are not what their dtype says."""

import torch

from .._torch.sharding import is_sharded


def is_quantised(value: object) -> bool:
    """As torchao's state in 8 bits is, which can only be read whole and written whole."""
    return isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__") and not is_sharded(value)


def as_stored(parameter: torch.Tensor) -> torch.Tensor:
    """The bytes of a frozen weight of 4 bits that is packed into floats, of which some are then NaN."""
    if parameter.requires_grad or is_sharded(parameter) or is_quantised(parameter) or parameter.is_meta:
        return parameter
    if not parameter.is_floating_point() or not parameter.is_contiguous() or parameter.dim() == 0:
        return parameter
    with torch._C.DisableTorchFunction():
        is_packed = hasattr(parameter, "quant_state") or (parameter.itemsize == 2 and bool(parameter.isnan().any()))
        return parameter.detach().view(torch.uint8) if is_packed else parameter
