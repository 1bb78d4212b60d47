"""A wrapper such as DataParallel splits one call among replicas of its module. Each is a micro-batch of its own."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._link.micro_batches import MicroBatch
from .._measure.digests import same_bits


@dataclass
class Share:
    """The rows of the call that one replica has got."""

    rows: slice
    micro_batch: MicroBatch
    has_own_buffers: bool


def copied_tensors(replica: nn.Module, original: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each with its original. A replica holds its parameters as plain attributes."""
    for copy, module in zip(replica.modules(), original.modules(), strict=False):
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and isinstance(own := getattr(copy, name, None), torch.Tensor) and own is not tensor:
                yield own, tensor


class Shares:
    """Of one call of the wrapper. Threads arrive in any order, so a share is known by its inputs."""

    def __init__(self, whole: MicroBatch, original: nn.Module, batch_dim: int) -> None:
        self._whole = whole
        self._original = original
        self._batch_dim = batch_dim
        self._shares: list[Share] = []
        self._lock = threading.Lock()

    def claim(self, replica: nn.Module, inputs: Any) -> Share | None:
        """Nothing if the replica has the whole batch, or inputs that the wrapper did not get."""
        own = MicroBatch(self._whole.training, self._whole.replica)
        with torch._C.DisableTorchFunction(), self._lock:
            own.add("input", inputs, self._batch_dim)
            first = next(iter(own.tensors.values()), None)
            if first is None or not 0 < own.rows < self._whole.rows:
                return None
            for start in range(self._whole.rows - own.rows + 1):
                rows = slice(start, start + own.rows)
                free = all(rows.stop <= each.rows.start or each.rows.stop <= start for each in self._shares)
                if free and any(same_bits(first, each[rows]) for each in self._whole.tensors.values()):
                    shared = {id(each) for each in self._original.buffers()}
                    self._shares.append(Share(rows, own, not any(id(each) in shared for each in replica.buffers())))
                    return self._shares[-1]
        return None

    def micro_batches(self) -> list[MicroBatch]:
        """After the call. Its draws stay together, since they know their replica."""
        whole, shares = self._whole, sorted(self._shares, key=lambda each: each.rows.start)
        if not shares or sum(each.micro_batch.rows for each in shares) != whole.rows:
            return [whole]
        for number, share in enumerate(shares):
            own = share.micro_batch
            own.replica += number * share.has_own_buffers
            own.tensors = {key: tensor[share.rows] for key, tensor in whole.tensors.items()}
            own.omitted = whole.omitted
            own.draws, own.digests = (whole.draws, whole.digests) if number == 0 else ([], [])
        return [each.micro_batch for each in shares]
