"""Counts a process's updates, in the same way whether it is recorded or timed."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._find.model_state import held_by
from .._measure.host import sample_of
from .._torch.hooks import eager
from .._torch.sharding import own_part


def is_empty(optimizer: Optimizer) -> bool:
    """Whether its step is only to make its state, as before a checkpoint is saved or loaded."""
    if optimizer.state or any(group.get("lr") != 0 for group in optimizer.param_groups):
        return False
    with torch._C.DisableTorchFunction():
        gradients = [each.grad for each in held_by(optimizer) if each.grad is not None]
        return bool(gradients) and not any(own_part(each).to_dense().any() for each in gradients)


class Updates:
    """Those of the first optimizer that steps, and of any that takes its parameters over."""

    def __init__(self, undo: ExitStack) -> None:
        self.count = 0
        self.weights: list[float] = []  # a sample, from before the latest update
        self.before_any: Callable[[Optimizer], None] = lambda _: None
        self.before: Callable[[Optimizer], None] = lambda _: None
        self.after: Callable[[Optimizer], None] = lambda _: None
        self._first: torch.Tensor | None = None
        self._is_empty = False
        self._depth = 0  # one optimizer may step another
        undo.enter_context(register_optimizer_step_pre_hook(self._enter))
        undo.enter_context(register_optimizer_step_post_hook(self._leave))

    def sample(self, optimizer: Optimizer) -> None:
        self.weights = sample_of(held_by(optimizer), per_tensor=8).tolist()

    def _counts(self, optimizer: Optimizer) -> bool:
        if self._first is None:
            self._first = next((each for each in held_by(optimizer) if each.requires_grad), None)
        return any(each is self._first for each in held_by(optimizer))

    @eager
    def _enter(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._is_empty = self.count == 0 and is_empty(optimizer)
        if self._is_empty:
            return
        if self._counts(optimizer):
            self.count += 1
            self.before(optimizer)
        self.before_any(optimizer)

    @eager
    def _leave(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if self._depth == 0 and not self._is_empty and self._counts(optimizer):
            self.after(optimizer)
