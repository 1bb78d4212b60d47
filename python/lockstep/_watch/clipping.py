"""Sees by how much the loop clips its gradients, which would otherwise hide a wrong factor in them."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch

from .._measure.held import pieces_of
from .._torch.hooks import eager
from .._torch.patches import Patch
from .._torch.sharding import whole

GUARD = 1e-6  # as in torch.nn.utils.clip_grad_norm_


class Clipping:
    def __init__(self) -> None:
        self._calls: list[tuple[float, torch.Tensor]] = []

    def install(self, undo: ExitStack) -> None:
        real = Patch.CLIP_WITHIN.current
        note = eager(lambda call: self._calls.append(call))

        def clip(parameters: Any, max_norm: float, total_norm: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            note((max_norm, total_norm))
            real(parameters, max_norm, total_norm, *args, **kwargs)

        Patch.CLIP_WITHIN.apply(undo, clip)
        Patch.CLIP.apply(undo, clip)

    def norm_before(self, gradients: Iterable[torch.Tensor]) -> float | None:
        """Of the step's gradients, if they were clipped exactly once. It is found from the factor and the clipped
        gradients, since the loop's own norm may be another kind or still hold a loss scale."""
        calls, self._calls = self._calls, []
        gradients = list(gradients)
        if len(calls) != 1 or not gradients:
            return None
        limit, total = float(calls[0][0]), float(whole(calls[0][1]))
        factor = min(1.0, limit / (total + GUARD))
        pieces = (piece for each in gradients for piece in pieces_of(each))
        norm = math.hypot(*(float(torch.linalg.vector_norm(each, dtype=torch.float64)) for each in pieces))
        return norm / factor if factor > 0 else None
