"""Notices FP8: in a scaled product, within an autograd function, and in Inductor's code."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .._measure.host import Tensors
from .._torch.functions import around_backward, around_functions
from .._torch.hooks import eager
from .._torch.inductor import Notes, around_code
from .._torch.kernels import BELOW, intercept

FORMATS = "cut/fp8@step"  # the bits after the point, forward and backward; zero for no FP8
BY_BITS = {3: torch.float8_e4m3fn, 2: torch.float8_e5m2}
BITS = {torch.float8_e4m3fnuz: 3, torch.float8_e5m2fnuz: 2} | {dtype: bits for bits, dtype in BY_BITS.items()}
PRODUCTS = ("_scaled_mm", "_scaled_mm.out", "_scaled_mm_v2", "_scaled_mm_v2.out")
ScaledProduct = Callable[[dict[str, Any], torch.Tensor], None]  # hears of the arguments, by name, and of the result


@dataclass(frozen=True)
class Formats:
    """The coarsest in each pass of a leader's step."""

    forward: torch.dtype
    backward: torch.dtype | None

    @staticmethod
    def of(step: Tensors) -> "Formats | None":
        forward, backward = step[FORMATS].tolist() if FORMATS in step else (0, 0)
        return Formats(BY_BITS[forward], BY_BITS.get(backward)) if forward else None


class Fp8(TorchFunctionMode):
    def __init__(self, undo: ExitStack, is_watching: Callable[[], bool], in_backward: Callable[[], bool]) -> None:
        super().__init__()
        self.sightings = 0
        self.on_product: ScaledProduct = lambda *_: None
        self._is_watching = is_watching
        self._in_backward = in_backward
        self._bits: dict[bool, int] = {}  # of this step, by whether it was in a backward pass
        around_functions(undo, self._apply)
        around_code(undo, self._run_code)
        intercept(undo, [name for name in PRODUCTS if _exists(name)], self._kernel)

    @property
    def is_used(self) -> bool:
        return bool(self._bits)

    def take(self) -> Tensors:
        bits, self._bits = self._bits, {}
        return {FORMATS: torch.tensor([bits.get(False, 0), bits.get(True, 0)], device="cpu")} if bits else {}

    def _see(self, dtypes: Iterable[torch.dtype]) -> None:
        for bits in (BITS[each] for each in dtypes if each in BITS and self._is_watching()):
            self.sightings += 1
            self._bits[self._in_backward()] = min(bits, self._bits.get(self._in_backward(), bits))

    def _apply(self, _: type, run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if not self._is_watching():
            return run(*args)
        before = self.sightings
        with self:
            result = run(*args)
        if self.sightings > before:
            around_backward(result, lambda: self)
        return result

    def _run_code(self, notes: Notes, _: list[Any], run: Callable[[], Any]) -> Any:
        self._see(notes["dtypes"])
        return run()

    @eager
    def _kernel(self, _: str, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            result = operator.redispatch(keys & BELOW, *args, **kwargs)
            if not result.is_meta:
                self._see(each.dtype for each in args[:2])
                names = (each.name for each in operator._schema.arguments)
                self.on_product(dict(zip(names, args, strict=False)) | kwargs, result)
        return result

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            with torch._C.DisableTorchFunction():
                self._see(each.dtype for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        return result


def _exists(name: str) -> bool:
    packet, _, overload = name.partition(".")
    return hasattr(getattr(torch.ops.aten, packet, None), overload or "default")
