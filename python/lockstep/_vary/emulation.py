"""Rounds as a narrow dtype would, in code that goes on to see a wide one, and so takes none of its narrow branches."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from .._measure.sums import is_plain
from .._torch.hooks import IN_PLACE


def rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """To the dtype's digits, whatever its range: a scale would have kept the values within that."""
    with torch._C.DisableTorchFunction():
        fraction, exponent = values.detach().float().frexp()
        nearest = torch.ldexp(fraction.to(dtype).float(), exponent).to(values.dtype)
        return values + (nearest - values.detach()).nan_to_num(0, 0, 0)


def in_fp8(product: Callable[..., Any], forward: torch.dtype, backward: torch.dtype | None) -> Callable[..., Any]:
    """With its operands and the gradient of its result rounded. A bias stays as it is."""

    def multiply(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            args, kwargs = tree_map_only(
                torch.Tensor, lambda each: each if each.dim() == 1 else rounded(each, forward), (args, kwargs)
            )
        result = product(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if backward is not None and result.requires_grad:
                result.register_hook(lambda gradient: rounded(gradient, backward))
            return result.clone()  # so that its cut gets the gradient first

    return multiply


def _floats_in(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor) and each.is_floating_point()]


class Emulation(TorchFunctionMode):
    """From the model's call to the backward pass, rounds each new result that comes from a parameter or an input, and
    its gradient. Autocast rounds fewer."""

    def __init__(self, undo: ExitStack, dtype: torch.dtype) -> None:
        super().__init__()
        self.on = False  # it cannot be left within the call of backward, so it is only switched
        self.rounds_targets = False
        undo.enter_context(self)
        self._dtype = dtype
        self._activations = WeakIdKeyDictionary()

    def take_inputs(self, inputs: Any) -> None:
        for each in _floats_in(inputs):
            self._activations[each] = True

    def round_in_place(self, tensors: Iterable[torch.Tensor]) -> None:
        for each in tensors:
            if is_plain(each) and each.is_floating_point():
                each.data.copy_(rounded(each.data, self._dtype))

    def _as_target(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            is_data = is_plain(tensor) and tensor.is_floating_point() and not tensor.requires_grad
        return rounded(tensor, self._dtype) if is_data else tensor

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not self.on or torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            meets_result = self.rounds_targets and any(each.requires_grad for each in _floats_in((args, kwargs)))
        if meets_result and not IN_PLACE.fullmatch(getattr(func, "__name__", "")):
            args, kwargs = tree_map_only(torch.Tensor, self._as_target, (args, kwargs))
        result = func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            given = _floats_in((args, kwargs))
            if not any(
                isinstance(each, torch.nn.Parameter) or each.requires_grad or each in self._activations
                for each in given
            ):
                return result
            for each in _floats_in(result):
                self._activations[each] = True
                if is_plain(each) and not any(torch._C._is_alias_of(each, one) for one in given):  # type: ignore[attr-defined]
                    self.round_in_place([each])
                    if each.grad_fn is not None:
                        each.register_hook(
                            lambda gradient: None if gradient is None else rounded(gradient, self._dtype)
                        )
        return result
