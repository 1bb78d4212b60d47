"""Sees the random numbers that a step draws, and gives a follower the leader's."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._guards import CompileContext

from .._link.micro_batches import Draw, MicroBatch
from .._measure.digests import digest
from .._measure.host import Tensors, on_host
from .._torch.cuda_graphs import is_capturing, refuse_capture
from .._torch.hooks import eager, infers_shapes, runs_inductors_code
from .._torch.kernels import BELOW, intercept
from . import attention_masks
from .replay import CHOICE, Replay

FILLING = ("bernoulli_.float", "normal_", "uniform_", "exponential_", "cauchy_", "log_normal_", "geometric_")
COUNTING = ("random_", "random_.from", "random_.to", "randperm.generator_out")
GIVEN_SELF = ("poisson", "_standard_gamma", "_sample_dirichlet")
NORMALS = ("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor")
CONDITIONAL = ("bernoulli_.Tensor", "binomial", *NORMALS, *GIVEN_SELF)  # a tensor decides their distribution
HIGHEST_SEED = 2**63 - 1
LARGEST_DRAW = 2**26  # elements outside the model; more are a data set


def generator_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _set_generator_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)


class _Thread(threading.local):
    drawing = False
    seeds: list[torch.Tensor] | None = None  # that Inductor's code has drawn in this call
    replica: int | None = None  # of DataParallel, whose call this thread is in


class Draws:
    def __init__(self) -> None:
        self.unseen = False  # whether a forward pass drew numbers that a follower cannot be given
        self.unmatched = False  # whether one of its draws found none of the leader's
        self.by_inductor = False  # whether its code has drawn through PyTorch's generator
        self.missed_inductors = False  # whether its own generator has made numbers that could not be read
        self.in_backward = False
        self.watching = False
        self.keeps = True
        self.spans_parts = False  # the loop calls the model piece by piece, so its dropout may come between the calls
        self.shuffles_alike = False  # with the leader, by itself; so a shuffle that differs is a difference of the data
        self.own_data = False
        self.rank = 0
        self.device = torch.device("cpu")
        self._thread = _Thread()
        self._lock = threading.Lock()
        self._replicas = 0
        self._replay: Replay | None = None
        self._last_replay: Replay | None = None
        self._served: dict[int, int] = {}
        self._micro_batch: MicroBatch | None = None
        self._latest: MicroBatch | None = None
        self._places: torch.Tensor | None = None
        self._group = 0
        self._has_called = False  # the model, in this step
        self._outside: list[Draw] = []
        self._state = torch.empty(0)
        # By the generator's state, for a checkpoint's recomputation.
        self._given: dict[object, torch.Tensor | None] = {}

    def install(self, undo: ExitStack) -> None:
        self._owner = os.getpid(), threading.get_ident()
        intercept(undo, (*FILLING, *COUNTING, *CONDITIONAL, "native_dropout", *attention_masks.KERNELS), self._kernel)
        intercept(undo, ["multinomial"], self._choose)

    def watch(self, watching: bool, replay: Replay | None) -> None:
        if replay is not None and self._last_replay is not None:
            replay.come_after(self._last_replay)
        self.watching, self._replay, self._last_replay = watching, replay, replay or self._last_replay

    def begin(self, micro_batch: MicroBatch, places: torch.Tensor | None) -> None:
        """A call of the model, with the leader's row for each of its own."""
        self._micro_batch, self._places, self._has_called = micro_batch, places, True
        self._latest = micro_batch if self.spans_parts else None
        self._state = generator_state(self.device)
        self.next_group()

    def end(self) -> None:
        self.unseen |= self._micro_batch is not None and not torch.equal(self._state, generator_state(self.device))
        self._micro_batch = self._places = self._thread.replica = None
        self._group, self._replicas = self._group + self._replicas, 0

    def enter_replica(self, number: int | None) -> None:
        """Within a call of the model, each replica draws for its own rows. They come by number, or else in turn."""
        if self._micro_batch is not None:
            self._thread.replica = self._replicas if number is None else number
            self._replicas = max(self._replicas, self._thread.replica + 1)

    @property
    def _own_group(self) -> int:
        return self._group + (self._thread.replica or 0)

    def next_group(self) -> None:
        self._group += 1

    @contextmanager
    def taking_seeds(self) -> Iterator[list[torch.Tensor]]:
        seeds: list[torch.Tensor] = []
        self._thread.seeds = seeds
        try:
            yield seeds
        finally:
            self._thread.seeds = None

    def miss_inductors(self) -> None:
        self.unseen = self.missed_inductors = True

    def add(self, kind: str, law: tuple[float, ...], drawn: torch.Tensor) -> None:
        """Of a leader: numbers that came through no operator."""
        with self._lock:
            self._add(kind, law, drawn)

    def _add(self, kind: str, law: tuple[float, ...], drawn: torch.Tensor) -> None:
        if drawn.numel() > 0:
            self._note(
                Draw(kind, tuple(map(float, law)), on_host(drawn), self.rank, self._own_group), self._micro_batch
            )

    def take(self) -> tuple[list[Draw], Tensors]:
        """The step's draws outside the model, and what a follower has to say of the leader's."""
        outside, self._outside, self._latest, self._has_called = self._outside, [], None, False
        self._given.clear()
        return outside, {
            key: torch.tensor([-1], device="cpu") for key in (self._replay.all_remarks() if self._replay else ())
        }

    @eager
    def _kernel(self, name: str, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            return operator.redispatch(keys & BELOW, *args, **kwargs)

        formals = operator._schema.arguments
        named = (
            {each.name: each.default_value for each in formals}
            | dict(zip((each.name for each in formals), args, strict=False))
            | kwargs
        )
        device = next(each.device for each in named.values() if isinstance(each, torch.Tensor))
        if named.get("dropout_p") == 0:
            return run()
        if not self._watches(device, named) or (self._micro_batch is None and is_capturing()):
            return run()
        refuse_capture("dropout or another random draw")
        before = generator_state(device)
        self._thread.drawing = True
        try:
            result = run()
            with self._lock, torch._C.DisableTorchFunction():
                if name in attention_masks.KERNELS:
                    self._see_attention(named, before, lambda given: operator.redispatch(keys & BELOW, **given))
                else:
                    self._see(name, named, result, before)
        finally:
            self._thread.drawing = False
        if self._micro_batch is not None and device == self.device:
            self.unseen |= not torch.equal(before, self._state)
            self._state = generator_state(device)
        return result

    @eager
    def _choose(self, _: str, operator: Any, keys: Any, odds: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Rounding flips a choice even with the same random numbers, so a follower takes the leader's."""
        chosen = operator.redispatch(keys & BELOW, odds, *args, **kwargs)
        if not self._watches(odds.device, kwargs) or is_capturing() or self.in_backward or self._is_own_data():
            return chosen
        with self._lock, torch._C.DisableTorchFunction():

            def logarithms() -> torch.Tensor:
                return (odds.gather(-1, chosen).double() / odds.sum(-1, keepdim=True, dtype=torch.float64)).log().cpu()

            values = torch.stack([chosen.cpu().double(), logarithms()], -1)
            draw = Draw(CHOICE, (float(odds.shape[-1]),), values, self.rank, self._own_group)
            given = self._note(draw, self._micro_batch)
            if given is not None and self._replay is not None and given.shape == values.shape:
                chosen.copy_(given[..., 0])
                self._replay.weigh(given[..., 1], logarithms())
        return chosen

    def _is_own_data(self) -> bool:
        """A follower that is handed its samples draws others for nothing."""
        return self.own_data and self._micro_batch is None and self._replay is not None

    def _watches(self, device: torch.device, named: dict[str, Any]) -> bool:
        """A generator of the script's own is a part of its data."""
        if not self.watching or self._thread.drawing or device.type == "meta" or named.get("generator") is not None:
            return False
        if os.getpid() != self._owner[0] or CompileContext.try_get() is not None or named.get("train") is False:
            return False
        on_own_thread = self.in_backward or self._thread.replica is not None or threading.get_ident() == self._owner[1]
        self.unseen |= not on_own_thread and self._micro_batch is not None and device.type == "cuda"
        return on_own_thread and not infers_shapes()

    def _see_attention(self, named: dict[str, Any], before: torch.Tensor, run: Callable[[dict[str, Any]], Any]) -> None:
        def run_again(given: dict[str, Any]) -> Any:
            _set_generator_state(named["query"].device, before)
            return run(given)

        if not self.keeps:  # no mask can be given to such a kernel
            self.unseen = True
        elif not self.in_backward:
            self._add("bernoulli", (1 - named["dropout_p"],), attention_masks.mask_of(named, run_again))

    def _see(self, name: str, named: dict[str, Any], result: Any, before: torch.Tensor) -> None:
        if named.get("to") == HIGHEST_SEED and runs_inductors_code():
            if self._thread.seeds is not None:
                self._thread.seeds.append(result.clone())
            elif not self.in_backward:
                self.miss_inductors()
            return
        self.by_inductor = self.by_inductor or runs_inductors_code()
        drawn = result[1] if name == "native_dropout" else result
        micro_batch = self._micro_batch
        if drawn.numel() == 0 or drawn.is_complex() or (micro_batch is None and drawn.numel() > LARGEST_DRAW):
            return
        draw = _described(name, named, drawn, self.rank, self._own_group)
        if self._is_own_data() and (draw.kind in ("random", "randperm") or not self._has_called):
            return
        state = drawn.device, digest(before)
        if not (self.in_backward and state in self._given):
            self._given[state] = self._note(draw, micro_batch)
        given = self._given[state]
        if given is None or given.shape != drawn.shape:
            return
        drawn.copy_(given)
        if name == "native_dropout":
            torch.mul(named["input"], drawn, out=result[0]).mul_(1 / (1 - named["p"]) if named["p"] < 1 else 0)

    def _note(self, draw: Draw, micro_batch: MicroBatch | None) -> torch.Tensor | None:
        """Returns the leader's numbers for it."""
        if self.keeps:
            (self._outside if micro_batch is None else micro_batch.draws).append(draw)
        if (within := micro_batch or self._latest) is not None and draw.kind == "bernoulli" and 0 < draw.law[0] < 1:
            within.digests.append(digest(draw.values) if draw.is_unique() else ~digest(draw.values))
        given = self._replay.give(draw, micro_batch, self._places, self._served) if self._replay else None
        if given is None and micro_batch is not None:
            self.unmatched = True
            self.unseen |= self._replay is not None and self._replay.has_in_another_form(draw)
        shuffles = draw.kind == "randperm" or (draw.kind == "random" and draw.values.dim() == 0)  # a sampler's seed
        return None if shuffles and self.shuffles_alike and not self._has_called else given


def _described(name: str, named: dict[str, Any], drawn: torch.Tensor, rank: int, group: int) -> Draw:
    kind = name.partition(".")[0].strip("_")
    values = drawn.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    given = [each for formal, each in named.items() if formal != "self" or name in GIVEN_SELF]
    law = tuple(float(each) for each in given if isinstance(each, int | float) and not isinstance(each, bool))
    if name in CONDITIONAL:
        conditions = [
            each.detach().cpu().double().expand_as(values) for each in given if isinstance(each, torch.Tensor)
        ]
        return Draw(f"{kind}-given", law, torch.stack([values.double(), *conditions], -1), rank, group)
    if name == "native_dropout":
        kind, law = "bernoulli", (1 - named["p"],)
    if name == "random_.to":
        law = (0, *law)
    return Draw(kind, law, values != 0 if kind == "bernoulli" else values, rank, group)
