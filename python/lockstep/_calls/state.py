"""What the sides keep from call to call: which tensors belong together, and which a call has updated."""

import torch

from .._measure.host import Tensors, copy_of
from .arguments import is_cast
from .side import Outcome, Side


class State:
    def __init__(self, plain: Side, fast: Side, kept: dict[int, torch.Tensor]) -> None:
        """`kept` has the first values of their tensors, by identity."""
        self._first = [
            {name: kept.get(id(each), each) for name, each in side.buffers().items()} for side in (plain, fast)
        ]
        own, theirs = self._first
        by_identity = {id(each): name for name, each in fast.buffers().items()}
        self._twins = {name: by_identity[id(each)] for name, each in plain.buffers().items() if id(each) in by_identity}
        self.apart = []  # the buffers of modules that start from other values
        for name in [each for each in own if each in theirs and each not in self._twins]:
            if is_cast(own[name], theirs[name]):
                self._twins[name] = name
            elif name not in plain.loose and own[name].shape == theirs[name].shape:
                self._twins[name] = name
                self.apart.append(name)
        self.apart.sort()

    def pair_by_value(self, own: Outcome, candidate: Outcome) -> None:
        """Those that both update, under other names."""
        plain, fast = self._first
        for name in (each for each in own.updated if each in plain and each not in self._twins):
            left = (each for each in candidate.updated if each in fast and each not in self._twins.values())
            if (twin := next((each for each in left if is_cast(plain[name], fast[each])), None)) is not None:
                self._twins[name] = twin

    def for_the_reference(self, candidates: Tensors, adopts: bool) -> Tensors:
        return {
            name: candidates[twin]
            for name, twin in self._twins.items()
            if twin in candidates and (adopts or name not in self.apart)
        }

    def results(self, truth: Outcome, own: Outcome, candidate: Outcome) -> list[Tensors]:
        """Those that either side has updated, as each call has left them."""
        names = {
            name: twin
            for name, twin in self._twins.items()
            if name in own.found and twin in candidate.found and (name in own.updated or twin in candidate.updated)
        }

        def left_by(outcome: Outcome, name: str) -> torch.Tensor:
            return copy_of(outcome.updated.get(name, outcome.found[name]))

        return [
            {f"output/buffers.{name}": left_by(each, names[name] if each is candidate else name) for name in names}
            for each in (truth, own, candidate)
        ]

    def unpaired(self, own: Outcome) -> list[str]:
        return [f"output/buffers.{name}" for name in own.updated if name not in self._twins]
