"""Runs a plain training in its leader's format, to show how much the plain code itself rounds there."""

from collections.abc import Iterable

import torch

from ._files import Leader, Tensors

LOSS_SCALE = "cut/loss-scale@step"
LOSS_BITS = "cut/loss-bits@step"


class Lowering:
    """Weights that the leader holds in 16 bits are cast. If it has others, autocast is on from the model's call to the
    backward pass. Nothing is put back, since such a run ends with its last step."""

    def __init__(
        self, leader: Leader, parameters: Tensors, buffers: Iterable[torch.Tensor], device: torch.device
    ) -> None:
        self._device = device.type
        self._precision: str = leader.header["precision"]
        self._step: Tensors = {}
        self._further = 1.0
        state = leader.step(-1)
        dtypes = [state.get(f"param/{name}", parameter).dtype for name, parameter in parameters.items()]
        self.casts = all(dtype.itemsize == 2 for dtype in dtypes)
        for parameter, dtype in zip(parameters.values(), dtypes, strict=True):
            parameter.grad = None
            parameter.data = parameter.data.to(dtype)
            if parameter.requires_grad:
                parameter.register_hook(lambda gradient: gradient / self._further)
        for buffer in buffers if self.casts else ():
            buffer.data = buffer.data.to(dtypes[0]) if buffer.is_floating_point() else buffer.data

    @staticmethod
    def needs(losses: list[torch.Tensor], loss_scale: float) -> Tensors:
        """What a lowered follower must know of this backward pass."""
        bits = min((8 * loss.element_size() for loss in losses), default=32)
        return {LOSS_SCALE: torch.tensor(loss_scale, device="cpu"), LOSS_BITS: torch.tensor(bits, device="cpu")}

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

    def before_backward(self, own_scale: float) -> float:
        """Returns the factor that gives this pass the leader's loss scale, so that the same gradients underflow."""
        torch.set_autocast_enabled(self._device, False)
        self._further = float(self._step.get(LOSS_SCALE, own_scale)) / own_scale
        return self._further
