"""Finds where the user's loop takes a step."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from .._find.flat_shards import FlatShards
from .._find.model_state import held_by
from .._torch.hooks import eager
from .._torch.patches import Patch


class Steps:
    """Calls `before` when an optimizer has its gradients, and `after` once each optimizer has stepped or been skipped.

    `before` gets the optimizer, the loss scale that is still in the gradients, and whether the update will be skipped.
    The last two may be tensors, so that a step which is not recorded does not wait for the device.
    """

    def __init__(
        self,
        before: Callable[[Optimizer, torch.Tensor | float, torch.Tensor | bool], None],
        after: Callable[[], None],
        may_repeat: bool,
    ) -> None:
        """With `may_repeat`, an optimizer's second update begins another step, as a critic's does in a GAN."""
        self.optimizers: list[Optimizer] = []
        self.before = before
        self.after = after
        self.passes_in_update = False  # whether an optimizer has called its closure again, as L-BFGS does
        self.flat: FlatShards | None = None  # through which the two callbacks see the optimizer
        self._may_repeat = may_repeat
        self._stepped: set[Optimizer] = set()
        self._depth = 0  # an optimizer that calls its base class's step runs the hooks twice
        self._calls = 0

    def add(self, undo: ExitStack, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
            undo.enter_context(optimizer.register_step_pre_hook(self._enter))
            undo.enter_context(optimizer.register_step_post_hook(self._leave))

    def replace_with(self, undo: ExitStack, optimizer: Optimizer) -> None:
        """It takes the place of those that held its parameters."""
        self.optimizers[:] = [each for each in self.optimizers if not _ids([each]) & _ids([optimizer])]
        self.add(undo, optimizer)

    def install(self, undo: ExitStack) -> None:
        real = Patch.SCALED_STEP.current

        def step(scaler: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            calls = self._calls
            result = real(scaler, optimizer, *args, **kwargs)
            if optimizer in self.optimizers and self._calls == calls:
                self._tell_before(optimizer, 1.0, True)
                self._finish(optimizer)
            return result

        Patch.SCALED_STEP.apply(undo, step)

    def running(self) -> bool:
        """Whether the loop is inside an optimizer's step."""
        return self._depth > 0

    @eager
    def _enter(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        self._calls += 1
        self._depth += 1
        if self._depth > 1:
            return None
        if self._may_repeat and not self._stepped.isdisjoint(self._seen_as(optimizer)):
            self._end()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._has_gradients(optimizer)
            return None
        unseen = [optimizer]

        def evaluate() -> Any:
            loss = closure()
            if unseen:
                self._has_gradients(unseen.pop())
            else:
                self.passes_in_update = True
            return loss

        return (
            (args, kwargs | {"closure": evaluate}) if "closure" in kwargs else ((args[0], evaluate, *args[2:]), kwargs)
        )

    def _has_gradients(self, optimizer: Optimizer) -> None:
        # A fused optimizer is handed the scale and the overflow, and deals with both inside its kernel.
        scale, overflow = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        self._tell_before(optimizer, 1.0 if scale is None else scale, False if overflow is None else overflow)

    def _tell_before(self, optimizer: Optimizer, scale: torch.Tensor | float, skipped: torch.Tensor | bool) -> None:
        with self.flat.unflattened(self.flat.stepping()) if self.flat else nullcontext():
            for each in self._seen_as(optimizer):
                self.before(each, scale, skipped)

    def _seen_as(self, optimizer: Optimizer) -> list[Optimizer]:
        return self.flat.stepping() if self.flat else [optimizer]

    @eager
    def _leave(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._finish(optimizer)

    def _finish(self, optimizer: Optimizer) -> None:
        self._stepped.update(self._seen_as(optimizer))
        known = self.flat.optimizers if self.flat else self.optimizers
        # One optimizer may step another, or have been made and dropped.
        if _ids(self._stepped) >= _ids(known) if self._may_repeat else len(self._stepped) == len(known):
            self._end()

    def _end(self) -> None:
        self._stepped.clear()
        with self.flat.unflattened() if self.flat else nullcontext():
            self.after()


def _ids(optimizers: Iterable[Optimizer]) -> set[int]:
    return {id(parameter) for each in optimizers for parameter in held_by(each)}
