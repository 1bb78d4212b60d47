"""Keeps a run's large tensors in its own process, in place of the trace's files, for as long as they are needed."""

import itertools
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

import torch

from .._measure.digests import same_bits
from .._measure.held import source_of
from .._measure.host import Tensors, copy_of, is_lent, is_sizeable
from .channel import Elsewhere
from .request import STATE
from .server import Server
from .turns import END, Turn, Turns

# The rest, such as inputs and random numbers, is read whole by every follower, and stays in the files.
HELD = (*STATE, "grad/", "output/", "cut/", "entering/", "replica/", "unset/", "piled/", "eval/", "export/")
# As a file lists it: the room, the number, the shape, and whether it is finite.
Place = tuple[str, int, list[int], bool]


@dataclass(slots=True)
class _Held:
    """No dictionary holds the tensors themselves, since it would look like a copy of the script's own."""

    number: int
    tensor: torch.Tensor


@dataclass
class _File:
    step: int
    is_initial: bool
    held: dict[str, _Held]


class Holder:
    def __init__(self, turns: Turns, fewest: int, leads: bool, device: torch.device) -> None:
        """A tensor is held if it has `fewest` elements."""
        self._turns = turns
        self._fewest = fewest
        self._leads = leads
        self._files: list[_File] = []
        self._numbers = itertools.count()
        self._by_number: dict[int, _Held] = {}
        self._judged = -1
        self._server = Server(turns.room, lambda number: self._by_number[number].tensor, device)

    def takes(self, key: str, tensor: torch.Tensor) -> bool:
        return tensor.is_meta or (is_sizeable(tensor, self._fewest) and key.startswith(HELD))

    def hold(self, tensors: Tensors, step: int, is_initial: bool) -> dict[str, Place]:
        """A tensor that has not changed since the last step keeps its number, and takes no more memory."""
        turn, earlier = self._turns.now(), self._files[-1].held if self._files else {}
        file, places = _File(step, is_initial, {}), {}
        twins: dict[tuple[object, ...], _Held] = {}  # one layer's output is often the next one's input
        for key, tensor in tensors.items():
            if isinstance(source := source_of(tensor), Elsewhere):
                places[key] = source.room, source.number, list(tensor.shape), False
                continue
            held = twins.get(identity := (tensor.data_ptr(), tensor.shape, tensor.dtype))
            if not self._keeps(key, step, is_initial, turn):
                places[key] = self._turns.room, -1, list(tensor.shape), False
                continue
            if held is None and key.startswith(STATE) and key in earlier and same_bits(tensor, earlier[key].tensor):
                held = earlier[key]
            file.held[key] = twins[identity] = held = held or _Held(next(self._numbers), tensor)
            finite = self._leads and key.startswith("grad/") and bool(tensor.sum().isfinite())
            places[key] = self._turns.room, held.number, list(tensor.shape), finite
        self._files.append(file)
        self._by_number |= {each.number: each for each in file.held.values()}
        return places

    def wait_after(self, step: int) -> None:
        """Answers for its tensors until lockstep wants a later step. Whatever it has been lent is copied then."""
        spare: dict[tuple[torch.Size, torch.dtype], list[_Held]] = defaultdict(list)

        def may_go_on(turn: Turn) -> bool:
            goes_on = turn.until > step or turn.until == END
            for held in self._let_go(turn):
                if goes_on and not is_lent(held.tensor):
                    spare[held.tensor.shape, held.tensor.dtype].append(held)
            return goes_on

        if torch.cuda.is_initialized():  # the activations' memory is for whoever has the turn
            torch.cuda.empty_cache()
        self._turns.wait(may_go_on, step, self._server.serve)
        for held in self._by_number.values():
            if is_lent(held.tensor):  # memory that is touched for the first time costs more than the copy
                alike = spare[held.tensor.shape, held.tensor.dtype]
                held.tensor = alike.pop().tensor.copy_(held.tensor) if alike else copy_of(held.tensor)

    def _keeps(self, key: str, step: int, is_initial: bool, turn: Turn) -> bool:
        return turn.needs(key, step, is_initial) and (self._leads or is_initial or step >= turn.judged)

    def _let_go(self, turn: Turn) -> list[_Held]:
        if turn.judged == self._judged:
            return []
        self._judged = turn.judged
        for file in self._files:
            file.held = {
                key: each for key, each in file.held.items() if self._keeps(key, file.step, file.is_initial, turn)
            }
        self._files = [file for file in self._files if file.held]
        kept: Container[int] = {each.number for file in self._files for each in file.held.values()}
        self._server.forget()
        return [self._by_number.pop(number) for number in list(self._by_number) if number not in kept]
