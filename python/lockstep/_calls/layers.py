"""The cuts of one call of a module."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from .._link.micro_batches import LeaderBatch, MicroBatch
from .._measure.host import Tensors
from .._watch.cuts import Cuts
from .._watch.fp8 import Fp8
from .pair import WITH_CUTS
from .side import Passes, Side


class Layers:
    """Keeps a side's own cuts or, given the keys of a leader's, swaps them for those."""

    def __init__(self, undo: ExitStack, side: Side, led: Tensors | None = None, reach: float = 0) -> None:
        assert side.state is not None
        self._side = side
        self._call = MicroBatch(training=True)
        self._leader = None if led is None else LeaderBatch(led | {"piece/rows": torch.tensor([1], device="cpu")})
        request = replace(WITH_CUTS, float64=False, reach=reach, follow=None if led is None else "")
        self._cuts = Cuts(undo, side.state, 1, request, None, None, Fp8(undo, lambda: False, lambda: False))
        self.lines = self._cuts.lines

    def around(self, passes: Passes) -> Passes:
        return replace(passes, forward=self._forward, backward=self._backward)

    @contextmanager
    def _forward(self) -> Iterator[None]:
        try:
            self._cuts.begin(self._side.model, self._call, self._leader, torch.tensor([0], device="cpu"))
            yield
        finally:
            self._cuts.end()

    @contextmanager
    def _backward(self) -> Iterator[None]:
        self._cuts.before_backward([], 1, False)
        yield
        self._cuts.after_backward()

    def take(self) -> tuple[Tensors, Tensors]:
        """A leader's by their names, and all else under keys."""
        return self._call.cuts, self._cuts.take()
