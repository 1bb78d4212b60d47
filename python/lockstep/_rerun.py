"""How a run departs from the script, when lockstep reruns it for a check."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from ._hooks import replace

NARROW = (torch.float32, torch.float16, torch.bfloat16)
NARROWING = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
WITHOUT_FLOAT64 = ("grouped_mm",)  # these run in float32, which the trace's precision then shows
MEASURED = ("output/", "loss", "grad/", "grad_norm", "buffer/", "eval/")  # all that a probe is asked for
STATE = ("param/", "buffer/", "optim/", "ema/")


@dataclass(frozen=True)
class Rerun:
    float64: bool
    probe: int  # from 1, which seeds the jitter
    jitter: float
    cuts: bool
    lowered: bool  # to the leader's format
    reach: float

    @staticmethod
    def from_environment() -> "Rerun | None":
        if not os.environ.get("LOCKSTEP_TRACE") or not os.environ.get("LOCKSTEP_RUN"):
            return None
        run = json.loads(os.environ["LOCKSTEP_RUN"])
        own = run["variation"]
        return Rerun(run["float64"], own["probe"], own["jitter"], run["cuts"], own["lowered"], own["reach"])

    def keeps(self, key: str, led: torch.Tensor | None) -> bool:
        """Whether a follower is asked for this tensor. The layers' check judges only the state that has 16 bits."""
        if self.cuts and key.startswith(STATE):
            return not self.lowered and led is not None and led.element_size() == 2
        return not self.probe or key.startswith(MEASURED)

    def move(self, tensors: Iterable[torch.Tensor], step: int) -> None:
        """Moves each element at random by up to a share of itself, as rounding might have."""
        generator = torch.Generator().manual_seed(step * 1000 + self.probe)
        for tensor in tensors if self.jitter else ():
            if tensor.is_floating_point() and not tensor.is_sparse:
                dtype = torch.promote_types(tensor.dtype, torch.float32)
                draws = torch.rand(tensor.shape, generator=generator, dtype=dtype, device="cpu")
                tensor.mul_((1 + self.jitter * (2 * draws - 1)).to(tensor.device))

    def leave(self) -> None:
        """A run with altered weights must not go on to evaluate them, or to save them over the user's."""
        if self.float64 or self.probe or self.cuts:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)


def widen(undo: ExitStack, tensors: Iterable[torch.Tensor], with_data: bool) -> None:
    """Turns these tensors into float64, and with them all that is computed from them.

    Other data is drawn in float64 than in float32, so a run that follows one in float32 must go without.
    """
    for tensor in tensors:
        if tensor.dtype in NARROW:
            gradient, tensor.grad = tensor.grad, None
            tensor.data = tensor.data.double()
            tensor.grad = None if gradient is None else gradient.double()
    if with_data:
        make_in_float64(undo)
    # Nothing overflows now, and the scaler's own kernels want float32.
    replace(undo, torch.amp.GradScaler, "_enabled", property(lambda _: False, lambda *_: None))
    undo.enter_context(_StayWide())


def make_in_float64(undo: ExitStack) -> None:
    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float64)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.double() if value.dtype in NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in NARROW else value


def _narrowed(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype == torch.float64 else value


class _StayWide(TorchFunctionMode):
    """Where an operator gets a float64 tensor, its other tensors and any dtype that it is asked for follow."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        writes = (
            name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__")) or "out" in kwargs
        )
        wide = any(
            isinstance(each, torch.Tensor) and each.dtype == torch.float64 for each in tree_leaves((args, kwargs))
        )
        if writes or not wide or name == "view":
            return func(*args, **kwargs)
        if func in NARROWING:
            return args[0]
        if name.strip("_") in WITHOUT_FLOAT64:
            args, kwargs = tree_map(_narrowed, (args, kwargs))
            return func(*args, **kwargs).double()
        return func(*tree_map(_widened, args), **tree_map(_widened, kwargs))
