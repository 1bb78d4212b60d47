"""Runs a plain training in its leader's format, to show how much the plain code itself rounds there."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .._find.model_state import ModelState
from .._link.files import Leader
from .._measure.host import Tensors
from .._torch.hooks import IN_PLACE

LOSS_SCALE = "cut/loss-scale@step"
GATHERED = "cut/weight-bits@step"
LOSS_BITS = "cut/loss-bits@step"


class Lowering:
    """Weights that the leader holds in 16 bits are cast. If it has others, autocast is on from the model's call to the
    backward pass."""

    def __init__(self, undo: ExitStack, leader: Leader, trained: ModelState) -> None:
        parameters = trained.parameters
        self._device = next(iter(parameters.values())).device.type
        self._precision: str = leader.header["precision"]
        self._step: Tensors = {}
        self._further = 1.0
        self._targets = _NarrowTargets()
        if leader.step(0).get(LOSS_BITS) == 16:
            undo.enter_context(self._targets)  # it cannot be left within the call of backward, so it is only switched
        if self._precision == "tf32":
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        state = leader.step(-1)
        dtypes = [state.get(f"param/{name}", parameter).dtype for name, parameter in parameters.items()]
        if leader.step(0).get(GATHERED) == 16:  # FSDP computes with narrow copies
            dtypes = [each if each.itemsize == 2 else getattr(torch, self._precision) for each in dtypes]
        self.casts = all(dtype.itemsize == 2 for dtype in dtypes)
        for parameter, dtype in zip(parameters.values(), dtypes, strict=True):
            undo.callback(_cast, trained, parameter, parameter.dtype)
            _cast(trained, parameter, dtype)
            if parameter.requires_grad:
                undo.enter_context(parameter.register_hook(lambda gradient: gradient / self._further))
        held = {id(each): state.get(f"buffer/{name}", each).dtype for name, each in trained.buffers().items()}
        for buffer in trained.all_buffers() if self.casts else ():
            dtype = held.get(id(buffer), dtypes[0])
            if buffer.is_floating_point() and dtype.is_floating_point:
                undo.callback(_cast, trained, buffer, buffer.dtype)
                _cast(trained, buffer, dtype)

    @staticmethod
    def needs(losses: list[torch.Tensor], loss_scale: float, weights: set[torch.dtype]) -> Tensors:
        """What a lowered follower must know of this backward pass."""
        bits = min((8 * loss.element_size() for loss in losses), default=32)
        facts = {
            LOSS_SCALE: loss_scale,
            LOSS_BITS: bits,
            GATHERED: max((8 * each.itemsize for each in weights), default=32),
        }
        return {key: torch.tensor(value, device="cpu") for key, value in facts.items()}

    def begin(self, step: Tensors) -> None:
        self._step = step
        if self._precision == "tf32":
            torch.set_float32_matmul_precision("high")
        elif not self.casts:
            torch.set_autocast_cache_enabled(False)
            torch.set_autocast_dtype(self._device, getattr(torch, self._precision))
            torch.set_autocast_enabled(self._device, True)

    def after_model(self) -> None:
        """A loss of 16 bits was computed outside the leader's autocast."""
        if self._step.get(LOSS_BITS) == 16:
            torch.set_autocast_enabled(self._device, False)
            self._targets.on = True

    def before_backward(self, own_scale: float) -> float:
        """Returns the factor that gives this pass the leader's loss scale, so that the same gradients underflow."""
        torch.set_autocast_enabled(self._device, False)
        self._targets.on = False
        self._further = float(self._step.get(LOSS_SCALE, own_scale)) / own_scale
        return self._further


def _cast(trained: ModelState, tensor: torch.Tensor, dtype: torch.dtype) -> None:
    """With the state that an optimizer keeps in its dtype."""
    own, tensor.grad = tensor.dtype, None
    for each in [tensor, *trained.slots_of(tensor)]:
        if each.dtype == own != dtype:
            each.data = each.data.to(dtype)


def like_the_leaders(inputs: Any, step: Tensors, narrow: bool) -> Any:
    """If the leader's inputs have 16 bits, these get the same values; with `narrow`, the same dtype too."""
    dtypes = {each.dtype for key, each in step.items() if key.startswith("input/") and each.is_floating_point()}
    if len(dtypes) != 1 or (dtype := dtypes.pop()).itemsize != 2:
        return inputs
    return tree_map_only(
        torch.Tensor,
        lambda each: each.to(dtype).to(dtype if narrow else each.dtype) if each.is_floating_point() else each,
        inputs,
    )


class _NarrowTargets(TorchFunctionMode):
    """Where a result of 16 bits meets float32 data, the data is rounded, as the leader's was."""

    on = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not self.on:
            return func(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        dtype = next((each.dtype for each in tensors if each.requires_grad and each.element_size() == 2), None)
        if dtype is not None and not IN_PLACE.fullmatch(getattr(func, "__name__", "")):
            args, kwargs = tree_map_only(
                torch.Tensor,
                lambda each: each.to(dtype) if each.dtype == torch.float32 and not each.requires_grad else each,
                (args, kwargs),
            )
        return func(*args, **(kwargs or {}))
