"""Rounds as a narrow dtype would, in code that goes on to see a wide one, and so takes none of its narrow branches."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .._measure.sums import is_plain


def rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """To the dtype's digits, whatever its range: a scale would have kept the values within that."""
    with torch._C.DisableTorchFunction():
        fraction, exponent = values.detach().float().frexp()
        nearest = torch.ldexp(fraction.to(dtype).float(), exponent).to(values.dtype)
        return values + (nearest - values.detach()).nan_to_num(0, 0, 0)


def in_fp8(product: Callable[..., Any], forward: torch.dtype, backward: torch.dtype | None) -> Callable[..., Any]:
    """With its operands and the gradient of its result rounded. A bias stays as it is, and so does its gradient."""

    def multiply(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            biases = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each) and each.dim() == 1]
            args, kwargs = tree_map_only(
                torch.Tensor, lambda each: each.detach() if each.dim() == 1 else rounded(each, forward), (args, kwargs)
            )
        result = product(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if backward is not None and result.requires_grad:
                result.register_hook(lambda gradient: rounded(gradient, backward))
            return result + sum((each - each.detach()).to(result.dtype) for each in biases)

    return multiply


class Emulation(TorchFunctionMode):
    """Rounds each new result that has a gradient, and that gradient. Autocast rounds fewer."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def round_in_place(self, tensors: Iterable[torch.Tensor]) -> None:
        for each in tensors:
            if is_plain(each) and each.is_floating_point():
                each.data.copy_(rounded(each.data, self._dtype))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            given = {id(each) for each in tree_leaves((args, kwargs))}
            for each in tree_leaves(result):
                is_new = isinstance(each, torch.Tensor) and id(each) not in given and each._base is None
                if is_new and is_plain(each) and each.grad_fn is not None and each.is_floating_point():
                    self.round_in_place([each])
                    each.register_hook(lambda gradient: None if gradient is None else rounded(gradient, self._dtype))
        return result
