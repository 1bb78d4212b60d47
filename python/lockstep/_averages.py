"""Finds what a script keeps as a moving average of its model, at whichever step it makes that."""

import gc
from collections import OrderedDict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import nn

from ._census import AVERAGES, MODULE, instances
from ._files import Tensors, unwrapped
from ._model_state import tensors_of
from ._sharding import is_sharded, own_part
from ._updates import sample_of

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
    sample: torch.Tensor
    motion: Motion
    place: int | None = None  # among the averages


def shapes_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in tensors.items() if not nn.parameter.is_lazy(each)}


def outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {id(child) for module in modules for child in module._modules.values()}
    return [module for module in modules if id(module) not in inner]


class Averages:
    """It holds on to nothing of the script's between two looks, since a loop may make its average anew each time."""

    def __init__(self, own: Tensors, old: Container[Any], masters: Tensors | None = None) -> None:
        """`old` has the modules of earlier runs in this process. `masters` are trained in place of their namesakes."""
        self.motion = Motion.UNRELATED  # of what was found last
        self.holder = ""
        self.undecided = False  # whether there were several, which ranks could not have told apart alike
        self._own = own
        self._trained = {name: each for name, each in own.items() if each.requires_grad}
        self._old = old
        self._masters = masters or {}
        self._seen: list[_Sighting] = []
        self._weights = sample_of(self._trained.values(), SAMPLED)

    def look(self) -> Tensors:
        """All that have moved like an average; else the only copy, which may be an average that fails to move."""
        with torch._C.DisableTorchFunction():
            weights = sample_of(self._trained.values(), SAMPLED)
            copies = list(
                {id(each[next(iter(self._trained))]): (key, name, each) for key, name, each in self._copies()}.values()
            )
            present = {identity for identity, _, _ in copies}
            self._seen = [self._sighting(*each, weights, present) for each in copies]
            self._weights = weights
            found = list(zip(self._seen, (tensors for _, _, tensors in copies), strict=True))
            if any(map(is_sharded, self._own.values())):
                self.undecided |= len(found) > 1
                found = found if len(found) == 1 else []
            else:
                found = self._chosen(found, weights)
        self.motion = max((each.motion for each, _ in found), default=Motion.UNRELATED)
        self.holder = " and ".join(each.holder for each, _ in found)
        return {
            f"{name}#{place + 1}" if place else name: tensor
            for place, (_, tensors) in enumerate(found)
            for name, tensor in tensors.items()
        }

    def _chosen(self, found: list[tuple[_Sighting, Tensors]], weights: torch.Tensor) -> list[tuple[_Sighting, Tensors]]:
        related = [each for each in found if each[0].motion > Motion.UNRELATED]
        moving = [each for each in related if each[0].motion == Motion.AVERAGE]
        moving.sort(key=lambda each: (each[0].place is None, each[0].place, float((each[0].sample - weights).norm())))
        for place, (sighting, _) in enumerate(moving):
            sighting.place = place
        return moving or (related if len(related) == 1 else [])

    def _sighting(
        self, identity: int, holder: str, tensors: Tensors, weights: torch.Tensor, present: set[int]
    ) -> _Sighting:
        sample = sample_of((tensors[name] for name in self._trained), SAMPLED)
        if sample.shape != weights.shape:  # one of the two is sharded
            return _Sighting(identity, holder, weights, Motion.COPIED)
        near = (sample - weights).norm() <= UNRELATED * weights.norm()
        # A module may take part in the passes, as a teacher does, so it counts even at rest.
        at_rest = Motion.UNRELATED if not near else Motion.RESTING if holder.startswith("a ") else Motion.COPIED
        gone = [each for each in self._seen if each.identity not in present and each.holder == holder]
        same = [each for each in self._seen if each.identity == identity] or gone
        earlier = min(same, key=lambda each: float((each.sample - sample).norm()), default=None)
        if earlier is None:
            return _Sighting(identity, holder, sample, at_rest)
        change, way = sample - earlier.sample, weights - earlier.sample
        dtype = tensors[next(iter(self._trained))].dtype
        if not change.any():
            motion = at_rest
        elif any(torch.equal(sample.to(dtype), each.to(dtype)) for each in (weights, self._weights)):
            motion = Motion.COPIED
        else:
            averages = near or change @ way > ALIGNED * change.norm() * way.norm()
            motion = Motion.AVERAGE if averages else Motion.UNRELATED
        return _Sighting(identity, holder, sample, max(motion, earlier.motion), earlier.place)

    def _copies(self) -> Iterator[tuple[int, str, Tensors]]:
        """With their identity and what to call them. Of two with the same tensors, the later has the better name."""
        if not (fewest := len(self._trained)):
            return
        for holder in gc.get_objects():
            kind = type(holder)
            is_holder = kind is dict or kind is list or kind is tuple or kind is OrderedDict
            if is_holder and len(holder) >= fewest and (tensors := self._by_name(holder)):
                yield id(holder), f"a {'dictionary' if isinstance(holder, dict) else 'list'}", tensors
        found = [each for each in instances(MODULE + AVERAGES) if each not in self._old]
        for each in outermost([each for each in found if "_modules" in vars(each)]):
            if shapes_of(tensors := tensors_of(each)) == shapes_of(self._own) and self._are_copies(tensors):
                yield id(each), type(each).__name__, tensors
        for each in found:
            if (shadows := vars(each).get("shadow_params")) and (tensors := self._by_name(shadows, nn.Parameter)):
                yield id(each), type(each).__name__, tensors

    def _by_name(self, holder: Any, also: type = torch.Tensor) -> Tensors:
        """A module's own dictionary of parameters is no average, so they count only where `also` says so."""
        named = isinstance(holder, dict)
        first = type(next(iter(holder.values() if named else holder), None))
        if first is not torch.Tensor and first is not also and first.__name__ != "DTensor":
            return {}
        keys = [unwrapped(key) for key in holder if isinstance(key, str)] if named else []
        values = list(holder.values() if named else holder)
        if len(keys) == len(values) and self._trained.keys() <= set(keys):
            tensors = {key: each for key, each in zip(keys, values, strict=True) if key in self._own}
        elif len(values) in (len(self._own), len(self._trained)) and not any("/" in key for key in keys):  # a trace's
            tensors = dict(zip(self._own if len(values) == len(self._own) else self._trained, values, strict=True))
        else:
            return {}
        return tensors if self._are_copies(tensors) else {}

    def _are_copies(self, tensors: Tensors) -> bool:
        return all(
            isinstance(copy := tensors[name], torch.Tensor)
            and copy is not self._masters.get(name)
            and copy.shape == each.shape
            and copy.layout == torch.strided
            and copy.is_floating_point() == each.is_floating_point()
            and copy.grad_fn is None
            and not copy.is_meta
            and type(own_part(copy).data) is torch.Tensor
            and not torch._C._is_alias_of(own_part(copy), own_part(each))  # type: ignore[attr-defined]
            for name, each in self._trained.items()
        )
