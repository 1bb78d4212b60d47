"""Lets a follower's batch norm see the same samples at a time as the leader's did."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import handle_torch_function, has_torch_function

from .._link.micro_batches import LeaderBatch
from .._torch.cuda_graphs import refuse_capture
from .._torch.patches import replace


def local_batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [each for each in model.modules() if isinstance(each, _BatchNorm) and not isinstance(each, nn.SyncBatchNorm)]


@dataclass
class _Forward:
    """A copy of the layer gets its own method back."""

    layer: _BatchNorm
    stand_in: Callable[[torch.Tensor], torch.Tensor]

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        return self.stand_in(input)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.layer, "forward")


class BatchNormByMicroBatch:
    def __init__(self, undo: ExitStack, model: nn.Module) -> None:
        # The rows of each of the leader's micro-batches, in its order, and whether it was on the first replica.
        self._groups: list[tuple[torch.Tensor, bool]] = []
        for layer in local_batch_norms(model):
            replace(undo, layer, "forward", _Forward(layer, self._stand_in(layer, layer.forward)))

    def begin(self, batch: LeaderBatch, places: torch.Tensor) -> None:
        order = places.argsort()
        micro_batches = torch.repeat_interleave(torch.tensor(batch.rows))[places[order]]
        first = (batch.step["piece/replica"] == 0).tolist()
        self._groups = [
            (order[micro_batches == micro_batch], first[micro_batch]) for micro_batch in micro_batches.unique().tolist()
        ]

    def end(self) -> None:
        self._groups = []

    @staticmethod
    def leave_out(replica: nn.Module, original: nn.Module) -> None:
        """A replica has a share of the samples already, and the stand-in would use the original's weights."""
        for copy, layer in zip(local_batch_norms(replica), local_batch_norms(original), strict=False):
            if copy is not layer:
                vars(copy).pop("forward", None)

    def _stand_in(
        self, layer: _BatchNorm, real: Callable[[torch.Tensor], torch.Tensor]
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        def normalise(x: torch.Tensor, kept: bool) -> torch.Tensor:
            own = dict(layer._buffers)
            if not kept:
                layer._buffers.update({name: buffer.clone() for name, buffer in own.items() if buffer is not None})
            y = real(x)
            layer._buffers.update(own)
            return y

        def forward(input: torch.Tensor) -> torch.Tensor:
            if len(self._groups) < 2 or not layer.training:
                return real(input)
            refuse_capture("batch norm that follows a leader's")
            return batch_norm(input, layer.weight, layer.bias)

        def batch_norm(input: torch.Tensor, *parameters: torch.Tensor | None) -> torch.Tensor:
            # Whoever looks for cuts must see one call, as it does in the leader.
            if has_torch_function((input,)):
                return handle_torch_function(batch_norm, (input,), input, *parameters)
            order = torch.cat([rows for rows, _ in self._groups])
            if len(input) % len(order) != 0:
                return real(input)
            samples = input.unflatten(0, (len(order), -1))
            parts = [normalise(samples[rows].flatten(0, 1), kept) for rows, kept in self._groups]
            joined: torch.Tensor = torch.cat(parts).unflatten(0, (len(order), -1))
            return joined[order.argsort()].flatten(0, 1)

        return forward
