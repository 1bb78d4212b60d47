"""Finds the objects that a script has made and never handed over."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

# By name, since some of these are in libraries that may not be there.
MODULE, AVERAGES, SAMPLER = ("Module",), ("EMAModel", "ExponentialMovingAverage"), ("DistributedSampler",)
SHARDING, STAGE = ("FSDPParamGroup",), ("_PipelineStageBase",)
TENSOR, TRAINING_STATE = ("Tensor",), ("Optimizer", "LRScheduler", "GradScaler")

_frozen: list[Any] = []


def instances(names: tuple[str, ...]) -> list[Any]:
    """Those of a class with one of these names. A process has a million objects, so only their types are asked."""
    objects = gc.get_objects()  # a list that was begun earlier would hold itself, and so keep everything alive
    objects += _frozen
    kinds = list(map(type, objects))
    addresses = list(map(object.__hash__, kinds))  # a class may have no hash of its own, and id() is audited
    chosen = {
        address
        for address, kind in dict(zip(addresses, kinds, strict=True)).items()
        if any(
            base.__name__ in names and (base.__name__ != "Module" or "torch.nn" in base.__module__)
            for base in kind.__mro__
        )
    }
    return list(compress(objects, map(chosen.__contains__, addresses)))


@contextmanager
def past_set_aside() -> Iterator[None]:
    """Keeps the objects made so far out of each search and collection, which would take longer than a small run."""
    _frozen[:] = instances(MODULE + AVERAGES + SAMPLER + SHARDING + STAGE + TENSOR + TRAINING_STATE)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        _frozen.clear()
