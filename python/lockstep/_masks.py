"""Takes the mask out of PyTorch's own dropout, as it is drawn."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
COMPOSITES = (aten.dropout, aten.dropout_, aten.feature_dropout, aten.feature_dropout_)


class MaskCapture(TorchDispatchMode):
    """Watches one call of dropout.

    A second draw from the same generator state may give another mask. CUDA has a fused kernel for dropout that is
    neither in place nor by channel, and which element gets which number there depends on strides, alignment and dtype.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fused = False
        self._mask: torch.Tensor | None = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.overloadpacket in COMPOSITES:  # they arrive whole only in inference mode
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket is aten.native_dropout:
            self.fused, self._mask = True, result[1]
        elif func.overloadpacket in (aten.bernoulli_, aten.bernoulli):
            self._mask = result != 0
        return result

    def kept(self, shape: torch.Size) -> torch.Tensor | None:
        """The mask with the input's shape, on the host. Dropout by channel draws one number for a whole channel."""
        if self._mask is None:
            return torch.ones(shape, dtype=torch.bool, device="cpu") if shape.numel() == 0 else None
        # It also adds an axis to an input that has none for the batch.
        mask = self._mask[0] if self._mask.dim() > len(shape) else self._mask
        return mask.cpu().expand(shape).contiguous()

    def apply(self, x: torch.Tensor, kept: torch.Tensor, p: float, inplace: bool) -> torch.Tensor:
        """Another mask, with this kernel's rounding. Only the fused one does not round 1 / (1 - p) to x's dtype."""
        multiply: Callable[[torch.Tensor | float], torch.Tensor] = x.mul_ if inplace else x.mul
        if self.fused:
            return multiply(kept.to(x.device)).mul_(1 / (1 - p))
        return multiply(kept.to(x.device, x.dtype) / (1 - p))
