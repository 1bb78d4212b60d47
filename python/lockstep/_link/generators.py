"""Keeps a follower's generators in step with its leader's between the windows of a long run.

The two may draw different amounts within a step, as for dropout, and would then shuffle the next epoch differently. So
the leader notes the state that a step left, if anything was drawn between that and the next forward pass.
"""

import pickle
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

import torch


def _file_of(folder: Path, rank: int) -> Path:
    return folder / f"generators-{rank}"


def _states(device: torch.device) -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [each.numpy().tobytes() for each in states]


class LeadingGenerators:
    def __init__(self, undo: ExitStack, folder: Path, rank: int, device: torch.device) -> None:
        self._file = undo.enter_context(_file_of(folder, rank).open("wb", buffering=0))
        self._device = device
        self._left: tuple[int, list[bytes]] | None = None

    def before_step(self, step: int) -> None:
        self._left = step, _states(self._device)

    def on_entering(self) -> None:
        left, self._left = self._left, None
        if left is not None and left[1] != _states(self._device):
            pickle.dump((left[0], [zlib.compress(each, 1) for each in left[1]]), self._file)


class FollowingGenerators:
    def __init__(self, undo: ExitStack, folder: Path, rank: int, ranks: int, device: torch.device) -> None:
        every_rank_has_one = _file_of(folder, ranks - 1).exists()
        self._file = undo.enter_context(_file_of(folder, rank).open("rb")) if every_rank_has_one else None
        self._device = device
        self._next: tuple[int, list[bytes]] = -1, []

    def before_step(self, step: int) -> None:
        with suppress(EOFError):
            while self._file is not None and self._next[0] < step:
                self._next = pickle.load(self._file)
        if self._next[0] != step:
            return
        host, *gpu = (torch.frombuffer(bytearray(zlib.decompress(each)), dtype=torch.uint8) for each in self._next[1])
        torch.set_rng_state(host)
        if gpu and self._device.type == "cuda":
            torch.cuda.set_rng_state(gpu[0], self._device)

    def on_entering(self) -> None:
        """A follower notes nothing."""
