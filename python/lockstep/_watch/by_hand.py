"""A loop with no optimizer, which changes its weights by itself."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .._measure.digests import fingerprint
from .._torch.hooks import eager
from .._torch.patches import Patch
from .._torch.tripwires import trip_on
from .precision import nodes_behind

CHANGES = 2  # in a row; one may be an initialisation from data


def _parameters_behind(roots: Any) -> list[torch.Tensor]:
    given = [roots] if isinstance(roots, torch.Tensor) else [each for each in roots if isinstance(each, torch.Tensor)]
    leaves = (getattr(node, "variable", None) for root in given for node in nodes_behind(root))
    return [each for each in leaves if isinstance(each, nn.Parameter)]


def notice_updates_by_hand(undo: ExitStack, found: Callable[[], None]) -> None:
    backward = Patch.BACKWARD.current
    parameters: list[torch.Tensor] = []
    sums: list[list[int]] = []

    def look_and_go_back(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            parameters[:] = parameters or _parameters_behind(tensors)
            if (now := fingerprint(parameters)) not in sums[-1:]:
                sums.append(now)
            if len(sums) > CHANGES:
                found()
        return backward(tensors, *args, **kwargs)

    Patch.BACKWARD.apply(undo, look_and_go_back)


class ByHand(Optimizer):
    """Stands for the loop's own code, so that its update is heard of as any other is."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        super().__init__(parameters, {})

    def tell(self, *tables: dict[int, Callable[..., Any]]) -> None:
        for hook in [hook for table in tables for hook in table.values()]:
            hook(self, (self,), {})


class UpdatesByHand:
    """The first module that is called with gradients is the model. An update begins when the loop first touches a
    weight after a backward pass, unless that is for another pass. It ends with the next call of a module."""

    def __init__(self, undo: ExitStack) -> None:
        self._optimizer: ByHand | None = None
        self._parameters: list[torch.Tensor] = []
        self._wires = undo.enter_context(ExitStack())
        self._is_updating = False
        call, backward = Patch.MODULE_CALL.current, Patch.BACKWARD.current

        def call_after_update(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return call(module, *args, **kwargs)
            return module(*args, **kwargs) if self._before_call(module) else call(module, *args, **kwargs)

        def go_back_and_wait(tensors: Any, *args: Any, **kwargs: Any) -> None:
            self._wires.close()
            if not {id(each) for each in _parameters_behind(tensors)} <= set(map(id, self._parameters)):
                raise RuntimeError("a loop with no optimizer must have all its parameters in the first module it calls")
            backward(tensors, *args, **kwargs)
            trip_on(self._wires, self._parameters, self._on_use)

        Patch.MODULE_CALL.apply(undo, call_after_update)
        Patch.BACKWARD.apply(undo, eager(go_back_and_wait))

    @eager
    def _before_call(self, module: nn.Module) -> bool:
        """Returns whether it has made the optimizer, on which others have put their own hooks in front of the call."""
        self.end()
        if self._optimizer is not None or not torch.is_grad_enabled():
            return False
        self._parameters = [each for each in module.parameters() if each.requires_grad]
        self._optimizer = ByHand(self._parameters) if self._parameters else None
        return self._optimizer is not None

    def _on_use(self, func: Callable[..., Any], run: Callable[[], Any]) -> Any:
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        if self._optimizer is not None and (attribute in ("grad", "data") or not torch.is_grad_enabled()):
            self._wires.close()
            self._is_updating = True
            with torch.no_grad():
                self._optimizer.tell(_global_optimizer_pre_hooks, self._optimizer._optimizer_step_pre_hooks)
        return run()

    def end(self) -> None:
        self._wires.close()
        if self._is_updating and self._optimizer is not None:
            self._is_updating = False
            with torch.no_grad():
                self._optimizer.tell(self._optimizer._optimizer_step_post_hooks, _global_optimizer_post_hooks)
