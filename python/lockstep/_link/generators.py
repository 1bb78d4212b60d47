"""Keeps a follower's generators in step with its leader's between the windows of a long run.

The two may draw different amounts within the model, as for dropout, and would then take other batches. So the leader
notes its state at the start of a step and after each call of the model, if anything is drawn before the next call.
"""

import pickle
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

Point = tuple[int, int]  # a step, and how many of its samples have gone through the model
States = tuple[bytes, ...]


def _file_of(folder: Path, rank: int) -> Path:
    return folder / f"generators-{rank}"


def states_of(device: torch.device) -> States:
    with torch._C.DisableTorchFunction():
        states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
        return tuple(each.numpy().tobytes() for each in states)


class LeadingGenerators:
    def __init__(self, undo: ExitStack, folder: Path, rank: int, device: torch.device) -> None:
        self._file = undo.enter_context(_file_of(folder, rank).open("wb", buffering=0))
        self._device = device
        self._passed: list[tuple[Point, States]] = []  # since the last call of the model
        self._noted: set[int] = set()

    def at(self, point: Point) -> None:
        self._passed.append((point, states_of(self._device)))

    def on_entering(self) -> None:
        """A state that has been noted before is not handed on, or the follower would repeat itself too."""
        passed, self._passed = self._passed, []
        now = states_of(self._device) if passed else ()
        fresh = [(point, states) for point, states in passed if states != now and hash(states) not in self._noted]
        for point, states in fresh:
            self._noted.add(hash(states))
            pickle.dump((point, [zlib.compress(each, 1) for each in states]), self._file)


class FollowingGenerators:
    def __init__(self, undo: ExitStack, folder: Path, rank: int, ranks: int, device: torch.device) -> None:
        every_rank_has_one = _file_of(folder, ranks - 1).exists()
        self._file = undo.enter_context(_file_of(folder, rank).open("rb")) if every_rank_has_one else None
        self._device = device
        self._next: tuple[Point, list[bytes]] = (-1, 0), []

    def at(self, point: Point) -> None:
        with suppress(EOFError):
            while self._file is not None and self._next[0] < point:
                self._next = pickle.load(self._file)
        if self._next[0] != point:
            return
        with torch._C.DisableTorchFunction():
            host, *gpu = (
                torch.frombuffer(bytearray(zlib.decompress(each)), dtype=torch.uint8) for each in self._next[1]
            )
            torch.set_rng_state(host)
            if gpu and self._device.type == "cuda":
                torch.cuda.set_rng_state(gpu[0], self._device)

    def on_entering(self) -> None:
        """A follower notes nothing."""
