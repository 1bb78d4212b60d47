"""Other weights for both sides. A fresh model's ones and zeros hide a factor that a kernel leaves out."""

from collections.abc import Iterable

import torch

from .derived import moved


class Weights:
    def __init__(self, trained: Iterable[torch.Tensor], kept: dict[int, torch.Tensor]) -> None:
        """The candidate's `trained` tensors. The reference takes their values from `kept`, by identity."""
        self.trained = list(trained)
        self._kept = kept
        self._first = {id(each): kept[id(each)] for each in self.trained}
        self._are_moved = False

    def choose(self, other: bool) -> None:
        """In place, as an optimizer does, so that a cache can tell by a tensor's version."""
        if other == self._are_moved:
            return
        self._are_moved = other
        with torch.no_grad():
            for seed, each in enumerate(self.trained):
                first = self._first[id(each)]
                each.copy_(moved(first, seed) if other else first)
        self._kept |= {id(each): each.detach().clone() for each in self.trained} if other else self._first
