"""Tells which copies of the weights are moving averages, at whichever step a script makes them."""

from collections.abc import Container
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import nn

from .._measure.host import Tensors, sample_of
from .._torch.sharding import is_sharded
from .copies import Copies, Copy
from .model_state import Model

UNRELATED = 0.7  # relative to the model's weights; another model's are about 1.4 away
ALIGNED = 0.99  # the cosine between an average's change and its way to the weights
SAMPLED = 256


class Motion(IntEnum):
    """What a copy of the weights has been seen to do."""

    UNRELATED = 0
    RESTING = 1
    COPIED = 2
    AVERAGE = 3


@dataclass
class _Sighting:
    identity: int
    holder: str
    names: list[str]  # of the trained weights that it has
    sample: torch.Tensor
    weights: torch.Tensor  # the model's sample
    motion: Motion = Motion.COPIED
    place: int | None = None  # among the averages


class Averages:
    """It holds on to nothing of the script's between two looks, since a loop may make its average anew each time."""

    def __init__(self, model: Model, old: Container[Any], masters: Tensors | None = None) -> None:
        self.motion = Motion.UNRELATED  # of what was found last
        self.holder = ""
        self.undecided = False  # whether there were several, which ranks could not have told apart alike
        self._copies = Copies(model, masters or {}, old)
        self._seen: list[_Sighting] = []

    def look(self, called: Container[nn.Module]) -> Tensors:
        """All that have moved like an average; else the only copy, which may be an average that fails to move."""
        with torch._C.DisableTorchFunction():
            copies = self._copies.find(called)
            self._seen = [self._sighting(each, {each.identity for each in copies}) for each in copies]
            found = list(zip(self._seen, copies, strict=True))
            if any(map(is_sharded, self._copies.own.values())):
                found = self._whole(found)
                self.undecided |= len(found) > 1
                found = found if len(found) == 1 else []
            else:
                found = self._chosen(found)
        self.motion = max((each.motion for each, _ in found), default=Motion.UNRELATED)
        self.holder = " and ".join(each.holder for each, _ in found)
        tensors: Tensors = {}
        for _, copy in found:
            for name, tensor in (copy.weights | copy.buffers).items():
                keys = [name, *(f"{name}#{number}" for number in range(2, len(found) + 1))]
                tensors[next(key for key in keys if key not in tensors)] = tensor
        return tensors

    def look_afresh(self) -> None:
        """Over many steps, a copy of the best weights so far would seem to move like an average too."""
        self._seen = []
        self.look(())

    def _whole(self, found: list[tuple[_Sighting, Copy]]) -> list[tuple[_Sighting, Copy]]:
        return [each for each in found if len(each[0].names) == len(self._copies.trained)]

    def _chosen(self, found: list[tuple[_Sighting, Copy]]) -> list[tuple[_Sighting, Copy]]:
        related = [each for each in found if each[0].motion > Motion.UNRELATED]
        moving = [each for each in related if each[0].motion == Motion.AVERAGE]
        moving.sort(
            key=lambda each: (each[0].place is None, each[0].place, float((each[0].sample - each[0].weights).norm()))
        )
        for place, (sighting, _) in enumerate(moving):
            sighting.place = place
        related = self._whole(related) or related
        return moving or (related if len(related) == 1 else [])

    def _sighting(self, copy: Copy, present: set[int]) -> _Sighting:
        names = [name for name in self._copies.trained if name in copy.weights]
        sample, weights = (
            sample_of(map(each.__getitem__, names), SAMPLED) for each in (copy.weights, self._copies.own)
        )
        now = _Sighting(copy.identity, copy.holder, names, sample, weights)
        if sample.shape != weights.shape:  # one of the two is sharded
            now.sample = weights
            return now
        near = (sample - weights).norm() <= UNRELATED * weights.norm()
        # A module may take part in the passes, as a teacher does, so it counts even at rest.
        now.motion = Motion.UNRELATED if not near else Motion.RESTING if copy.holder.startswith("a ") else Motion.COPIED
        alike = [each for each in self._seen if each.names == names and each.sample.shape == sample.shape]
        gone = [each for each in alike if each.identity not in present and each.holder == copy.holder]
        same = [each for each in alike if each.identity == copy.identity] or gone
        earlier = min(same, key=lambda each: float((each.sample - sample).norm()), default=None)
        if earlier is None:
            return now
        change, way, dtype = sample - earlier.sample, weights - earlier.sample, copy.weights[names[0]].dtype
        if change.any():
            copied = any(torch.equal(sample.to(dtype), each.to(dtype)) for each in (weights, earlier.weights))
            averages = near or change @ way > ALIGNED * change.norm() * way.norm()
            now.motion = Motion.COPIED if copied else Motion.AVERAGE if averages else Motion.UNRELATED
        now.motion, now.place = max(now.motion, earlier.motion), earlier.place
        return now
