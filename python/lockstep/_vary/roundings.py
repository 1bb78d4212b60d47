"""Finds what enters a float64 run already rounded, such as a table that was made in float32, or a constant of 8 digits.

Each side notes a mark for each such row and constant. What both have alike explains no difference between them. A
further run moves the rest by its own rounding, which shows how much of a difference that can explain.
"""

import functools
import math
import struct
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._link.files import Leader
from .._link.request import Request
from .._measure.host import Tensors
from .._torch.cuda_graphs import is_capturing
from .._torch.hooks import graphs_so_far
from .._torch.patches import Patch

MARKS = "narrow/"
ROUNDED_EARLY, LEADER_ROUNDED_EARLY = "rounded-early", "leader-rounded-early"
UNSEEN_IN_LEADER, UNSEEN_IN_FOLLOWER = 1, 2  # marks for code that hides its constants; the other side never has them
ROUNDED_DIGITS = range(6, 12)  # with fewer a constant is meant as it stands, and with more it was computed in float64
FLOAT32_EPS = torch.finfo(torch.float32).eps


@functools.lru_cache(maxsize=4096)
def _rounding_of(number: float) -> float:
    """The share of itself by which a constant may have been rounded."""
    if not 1e-30 < abs(number) < 1e30 or number.is_integer() or (math.frexp(number)[0] * 4096).is_integer():
        return 0
    digits = len(repr(abs(number)).partition("e")[0].replace(".", "").strip("0"))
    if digits in ROUNDED_DIGITS:
        return 0.5 * 10.0 ** (1 - digits)
    return FLOAT32_EPS if struct.unpack("f", struct.pack("f", number))[0] == number else 0


def _marks_of(tensor: torch.Tensor) -> torch.Tensor:
    """One for each row, so that the shards of a batch have those of the whole. Whole numbers were not rounded: 0."""
    values = tensor.detach().float()
    rows = values if values.dim() > 1 else values.unsqueeze(-1)
    factors = (2 * torch.arange(rows.shape[-1], device=rows.device) + 1) * 0x1E3779B97F4A7C15
    bits = rows.contiguous().view(torch.int32).long() * (rows != rows.round())
    return (bits * bits * factors + bits * factors * factors).sum(-1, keepdim=values.dim() > 1).cpu()


def _among(marks: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    return known[torch.searchsorted(known, marks.contiguous()).clamp_(max=len(known) - 1)] == marks


def _joined(marks: list[torch.Tensor]) -> torch.Tensor:
    joined: torch.Tensor = torch.cat([torch.zeros(1, dtype=torch.int64, device="cpu"), *marks]).unique()
    return joined


def _stored_marks(folder: Path) -> torch.Tensor:
    trace = Leader(folder)
    return _joined([each for step in range(trace.header["steps"]) for each in _marks_in(trace.step(step))])


def _marks_in(step: Tensors) -> list[torch.Tensor]:
    return [each for key, each in step.items() if key.startswith(MARKS)]


def _moved(wide: torch.Tensor, eps: float) -> torch.Tensor:
    """By one to two eps. Equal values move alike, as they were rounded alike."""
    values = wide.detach()
    chance = torch.sin(1e9 * values.abs().log())
    return wide * torch.where(values == values.round(), 1.0, 1 + eps * (chance.sign() + chance))


class Roundings:
    def __init__(self, undo: ExitStack, request: Request) -> None:
        self._notes = not (request.cuts or request.probe or request.rounded)
        self._moves = request.rounded
        self._unseen_mark = UNSEEN_IN_FOLLOWER if request.follows else UNSEEN_IN_LEADER
        self._unseen = False
        self._graphs = graphs_so_far()
        self._marks: list[torch.Tensor] = []
        self._constants: set[int] = set()
        self._noted = WeakIdKeyDictionary()  # parameters, with their versions
        self._own = self._peers = _joined([])
        if request.rounded:
            self._own = _joined([_stored_marks(Path(each.trace).parent) for each in request.by_window()])
            self._peers = _joined([_stored_marks(Path(str(each.peer or each.follow))) for each in request.by_window()])
        for patch in (Patch.SCRIPT_FUNCTION_CALL, Patch.SCRIPT_METHOD_CALL):
            self._watch_calls(undo, patch)

    def _watch_calls(self, undo: ExitStack, patch: Patch) -> None:
        real = patch.current

        def call(*args: Any, **kwargs: Any) -> Any:
            self._unseen = True
            return real(*args, **kwargs)

        patch.apply(undo, call)

    @property
    def weight_jitter(self) -> float:
        """Constants that cannot be seen have float32's digits at least. Weights that move as far stand in for them."""
        unseen = self._moves and bool(((self._own == UNSEEN_IN_LEADER) | (self._own == UNSEEN_IN_FOLLOWER)).any())
        return FLOAT32_EPS if unseen else 0

    def widened(self, tensor: torch.Tensor) -> torch.Tensor:
        wide = tensor.double()
        if torch.compiler.is_compiling():
            return _moved(wide, torch.finfo(tensor.dtype).eps) if self._moves else wide
        if not (self._notes or self._moves) or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            return wide
        with torch._C.DisableTorchFunction():
            plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
            if not plain or is_capturing() or torch._C._are_functorch_transforms_active():
                self._unseen = True
                return _moved(wide, torch.finfo(tensor.dtype).eps) if self._moves else wide
            if self._moves:
                shared = _among(_marks_of(tensor), self._peers).to(wide.device)
                return wide if shared.all() else wide.where(shared, _moved(wide, torch.finfo(tensor.dtype).eps))
            if not isinstance(tensor, torch.nn.Parameter):
                self._marks.append(_marks_of(tensor).flatten())
            elif self._noted.get(tensor) != tensor._version:
                self._noted[tensor] = tensor._version
                self._marks.append(_marks_of(tensor).flatten())
            return wide

    def constant(self, number: float) -> float:
        if torch.compiler.is_compiling() or not (rounding := _rounding_of(number)):
            return number
        mark: int = struct.unpack("q", struct.pack("d", abs(number)))[0]
        self._constants.add(mark)
        moves = self._moves and not _among(torch.tensor([mark], device="cpu"), self._peers)
        return number * (1 + rounding) if moves else number

    def take(self, rank: int) -> Tensors:
        """The marks since the last call."""
        marks, self._marks, constants, self._constants = self._marks, [], self._constants, set()
        if self._unseen or graphs_so_far() > self._graphs:
            constants.add(self._unseen_mark)
        marks.append(torch.tensor(list(constants), dtype=torch.int64, device="cpu"))
        return {f"{MARKS}{rank}": _joined(marks)} if self._notes else {}

    def compare(self, own: Tensors, led: Tensors) -> dict[str, bool]:
        """Whether either side has had marks of its own, up to this step."""
        if not self._notes:
            return {}
        self._own, self._peers = _joined([self._own, *_marks_in(own)]), _joined([self._peers, *_marks_in(led)])
        return {
            ROUNDED_EARLY: not _among(self._own, self._peers).all(),
            LEADER_ROUNDED_EARLY: not _among(self._peers, self._own).all(),
        }
