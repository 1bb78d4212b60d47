"""Sees by how much the loop clips its gradients, which would otherwise hide a wrong factor in them."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.utils import clip_grad

from ._hooks import eager, replace
from ._sharding import whole

GUARD = 1e-6  # as in torch.nn.utils.clip_grad_norm_


class Clipping:
    def __init__(self) -> None:
        self._calls: list[tuple[float, torch.Tensor]] = []

    def install(self, undo: ExitStack) -> None:
        real = clip_grad._clip_grads_with_norm_
        note = eager(lambda call: self._calls.append(call))

        def clip(parameters: Any, max_norm: float, total_norm: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            note((max_norm, total_norm))
            real(parameters, max_norm, total_norm, *args, **kwargs)

        replace(undo, clip_grad, "_clip_grads_with_norm_", clip)
        replace(undo, torch.nn.utils, "clip_grads_with_norm_", clip)

    def norm_before(self, gradients: Iterable[torch.Tensor]) -> float | None:
        """Of the step's gradients, if they were clipped exactly once. It is found from the factor and the clipped
        gradients, since the loop's own norm may be another kind or still hold a loss scale."""
        calls, self._calls = self._calls, []
        gradients = list(gradients)
        if len(calls) != 1 or not gradients:
            return None
        limit, total = float(calls[0][0]), float(whole(calls[0][1]))
        factor = min(1.0, limit / (total + GUARD))
        norm = math.hypot(*(float(torch.linalg.vector_norm(each, dtype=torch.float64)) for each in gradients))
        return norm / factor if factor > 0 else None
