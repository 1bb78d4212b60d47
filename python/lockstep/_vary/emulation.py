"""Rounds as a narrow dtype would, in code that goes on to see a wide one, and so takes none of its narrow branches."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .._measure.sums import is_plain


class Emulation(TorchFunctionMode):
    """Rounds each new result that has a gradient, and that gradient. Autocast rounds fewer."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def round_in_place(self, tensors: Iterable[torch.Tensor]) -> None:
        for each in tensors:
            if is_plain(each) and each.is_floating_point():
                each.data.copy_(self._rounded(each.data))

    def _rounded(self, values: torch.Tensor) -> torch.Tensor:
        """To its digits, whatever its range: a loss scale would have kept a gradient within that."""
        with torch._C.DisableTorchFunction():
            fraction, exponent = values.detach().frexp()
            rounded = torch.ldexp(fraction.to(self._dtype).to(values.dtype), exponent)
            return values + (rounded - values.detach()).nan_to_num(0, 0, 0)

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
                    each.register_hook(lambda gradient: None if gradient is None else self._rounded(gradient))
        return result
