"""Times both sides of `diff_call`. Every call gets values that neither side has seen, and one call is judged."""

import gc
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from time import perf_counter
from typing import Any
from unittest import mock

import torch
from torch.cuda import synchronize

from .holdings import keep_attributes, keep_values
from .side import Passes
from .trials import DRAWS_AN_INPUT, Call, Trials

WARM_UP = 3
FEWEST, MOST = 9, 200  # repetitions
SECONDS = 2


class Stopwatch:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._places = [place for place, each in enumerate(trials.inputs) if each.derivation.kind == "given"]
        tensors = [each for one in trials.inputs for each in one.example.arguments.tensors.values()]
        self._gpus = {
            each.device for each in [*tensors, *trials.pair.plain.held(), *trials.pair.fast.held()] if each.is_cuda
        }
        self._goes_back = False
        self._draw = 100 * DRAWS_AN_INPUT

    def race(self) -> dict[str, Any]:
        """A repetition takes each example once. The sides take turns at going first."""
        seconds: dict[str, list[list[float]]] = {"reference": [], "candidate": []}
        checked, calls = None, 0
        with ExitStack() as undo:
            undo.callback(gc.enable if gc.isenabled() else gc.disable)
            gc.disable()
            for repetition in range(-WARM_UP, MOST):
                if repetition == 0:
                    began = perf_counter()
                elif repetition >= FEWEST and perf_counter() - began > SECONDS:
                    break
                for role in sorted(seconds, reverse=repetition % 2 == 1):
                    taken = [0.0, 0.0]
                    for place in self._places:
                        call = self._call(role, place, self._timed(taken))
                        calls += call is not None and repetition >= 0
                        if call is not None and repetition >= 0 and secrets.randbelow(calls) == 0:
                            checked = call
                    seconds[role] += [taken] * (repetition >= 0)
        peaks = {role: max(self._peak(role, place) for place in self._places) for role in seconds}
        assert checked is not None
        self._trials.latest = checked
        return {
            "seconds": seconds,
            "goes_back": self._goes_back,
            "peak_bytes": peaks,
            "input": checked.key[0],
            "draw": checked.key[1],
        }

    def _call(self, role: str, place: int, passes: Passes) -> Call | None:
        self._draw += 1
        if role == "candidate":
            call = self._trials.call_candidate(place, self._draw, passes)
            self._goes_back |= bool(call.outcome.gradients)
            call.passes = Passes(without=call.passes.without)
            return call
        plain, arguments = self._trials.pair.plain, self._trials.inputs[place].arguments(self._draw)
        with ExitStack() as undo:
            keep_attributes(undo, plain.modules)
            keep_values(undo, [*plain.model.buffers(), *plain.buffers().values()])
            plain.call(arguments.copies(), arguments, passes)
        return None

    def _timed(self, taken: list[float]) -> Passes:
        @contextmanager
        def timing(place: int) -> Iterator[None]:
            self._wait()
            began = perf_counter()
            yield
            self._wait()
            taken[place] += perf_counter() - began

        return Passes(lambda: timing(0), lambda: timing(1))

    def _wait(self) -> None:
        """For every stream of each device."""
        for gpu in self._gpus:
            synchronize(gpu)

    def _peak(self, role: str, place: int) -> int:
        """Of the tensors that the two passes add to their arguments."""
        passes: list[tuple[int, int]] = []  # the most that each adds, and what it leaves
        meter: Callable[[list[tuple[int, int]]], Any] = self._on_gpus if self._gpus else _on_the_host
        self._call(role, place, Passes(lambda: meter(passes), lambda: meter(passes)))
        return max(passes[0][0], passes[0][1] + passes[1][0])

    @contextmanager
    def _on_gpus(self, passes: list[tuple[int, int]]) -> Iterator[None]:
        before = sum(map(torch.cuda.memory_allocated, self._gpus))
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        yield
        most, now = (
            sum(map(each, self._gpus)) for each in (torch.cuda.max_memory_allocated, torch.cuda.memory_allocated)
        )
        passes.append((most - before, now - before))


@contextmanager
def _on_the_host(passes: list[tuple[int, int]]) -> Iterator[None]:
    quiet = mock.patch.dict(os.environ, KINETO_LOG_LEVEL=os.environ.get("KINETO_LOG_LEVEL", "6"))
    with quiet, torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    sizes = [0, *accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))]
    passes.append((max(sizes), sizes[-1]))
