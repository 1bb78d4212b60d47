"""A large training keeps its tensors where they are, and waits after each step until that has been judged."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from .._link.holder import Holder, Place
from .._link.request import Request
from .._link.turns import END, Turns
from .._measure.host import Tensors, keep_in_place

COPIES_IN_A_STEP = 4  # of the parameters: those, their gradients, and Adam's two moments
BYTES_AN_ELEMENT_HELD = 1 << 14  # a tensor is held if it has one element for so many bytes of a large step


@contextmanager
def _apart_from_the_training() -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


class TurnTaking:
    """The first rank holds and answers for all, and the others only wait."""

    def __init__(self, undo: ExitStack, request: Request, turns: Turns) -> None:
        self.turns = turns
        self.lends = False  # whether a step's record may be the training's own tensors
        self._undo = undo
        self._request = request
        self._fewest = max(2, request.hold_from // BYTES_AN_ELEMENT_HELD)
        self._holder: Holder | None = None
        self._device = torch.device("cpu")
        self._is_first = True

    def begin(self, parameters: list[torch.Tensor], rank: int, ranks: int) -> None:
        self._device, self._is_first = parameters[0].device, rank == 0
        size = COPIES_IN_A_STEP * sum(each.numel() * each.element_size() for each in parameters)
        if rank == 0 and self._holder is None and (self._request.follows or size >= self._request.hold_from):
            self._hold()
            if ranks == 1:  # several send their tensors to the first, by way of the host
                self.lends = True
                keep_in_place(self._undo, self._fewest)

    def _hold(self) -> None:
        self._holder = Holder(self.turns, self._fewest, not self._request.follows, self._device)

    def hold(self, tensors: Tensors, step: int, is_initial: bool) -> dict[str, Place]:
        """Takes what need not go into the step's file. A small model may yet have large activations."""
        if self._holder is None and not is_initial and not self.turns.is_free():
            if sum(each.nbytes for each in tensors.values()) >= self._request.hold_from:
                self._hold()
            else:
                self.turns.go_free()
        if self._holder is None:
            return {}
        with _apart_from_the_training():
            taken = {key: each for key, each in tensors.items() if self._holder.takes(key, each)}
            return self._holder.hold(taken, step, is_initial)

    def wait_after(self, step: int) -> None:
        if self._holder is not None:
            with _apart_from_the_training():
                self._holder.wait_after(step)
        elif not self._is_first:
            self.turns.wait(lambda turn: turn.until > step or self.turns.is_free())

    def linger(self) -> None:
        """The loop has ended early. A leader may have been a step ahead, so that its last is yet to be judged."""
        if self._holder is not None and self.turns.now().judged < self.turns.now().until:
            self.wait_after(END)
