"""The function `diff`. The program leads, and asks this process to call the sides that are functions."""

import gc
import json
import signal
import socket
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import IO

from ._find.census import past_set_aside
from ._result import Result, flags_of_waivers, run_program

Side = str | Callable[[], object]


class Stalled(BaseException):
    """Ends a function that has taken no step in time."""


def diff(
    reference: Side,
    candidate: Side | None = None,
    steps: int | None = None,
    speed: bool = True,
    max_resolution: float | None = None,
    *,
    until: int | None = None,
    timeout: int | None = None,
    allow: str | Iterable[str] = (),
    seed: int | None = None,
    strict: bool = False,
    name: str | None = None,
    tolerance: Iterable[tuple[str, float, str]] = (),
    known_failure: str | None = None,
    logic: bool = True,
) -> Result:
    """Holds a fast training to a plain one.

    Args:
        reference: the plain training: a shell command, or a function without arguments that builds a model and trains
            it. A function is called several times in this process, and stopped after its last step.
        candidate: the fast one, likewise. Without it, the first is the fast one, and is held to itself with
            PyTorch's own speed-ups switched off.
        steps: how many to judge from the start. Without it five are, and the candidate goes on for a moment, to see
            whether another training follows.
        speed: whether to time both, if they agree.
        max_resolution: a pass that could have missed a larger relative error is inconclusive; by default 0.1.
        until: both go on to so many steps, of which each gets the cheap checks and some the full ones. By default 20,
            unless `steps` is given.
        timeout: ends a side that takes no step for so many seconds. For a function, call this in the main thread.
        allow: kinds of things that may stay unjudged, such as "coarse"; one word or several.
        seed: for the generators of Python, NumPy and torch, on both sides.
        strict: the reference's batch norm sees the whole batch, even if the candidate's saw micro-batches.
        name: of the case, in the report.
        tolerance: for each, a glob of keys, the relative gap that they may have, and the reason.
        known_failure: the reason why this pair is expected to diverge.
        logic: whether to run both in float64 too, which takes twice the memory.
    """
    values = {
        "steps": steps,
        "until": until,
        "timeout": timeout,
        "max-resolution": max_resolution,
        "seed": seed,
        "name": name,
    }
    flags = [f"--{flag}={value}" for flag, value in values.items() if value is not None]
    flags += flags_of_waivers(allow, tolerance, known_failure)
    flags += ["--no-speed"] * (not speed) + ["--no-logic"] * (not logic) + ["--strict"] * strict
    return run_diff(reference, candidate, flags)


def run_diff(reference: Side, candidate: Side | None, flags: list[str]) -> Result:
    sides = {"candidate": reference} if candidate is None else {"reference": reference, "candidate": candidate}
    for role, side in sides.items():
        if not isinstance(side, str) and not callable(side):
            raise TypeError(f"the {role} must be a shell command or a function, not {type(side).__name__}")
    functions = {role: side for role, side in sides.items() if not isinstance(side, str)}
    names = [side if isinstance(side, str) else getattr(side, "__name__", role) for role, side in sides.items()]

    def serve(channel: socket.socket, _: str) -> None:
        with channel.makefile("rw") as lines:
            _serve(lines, functions, may_stall=any(flag.startswith("--timeout") for flag in flags))

    return run_program(lambda _: [*flags, *(f"--function={role}" for role in functions)], names, serve)


def _serve(channel: IO[str], functions: dict[str, Callable[[], object]], may_stall: bool) -> None:
    calling = False

    def end_the_call(*_: object) -> None:
        if calling:
            raise Stalled

    with ExitStack() as undo:
        if may_stall and functions:  # harness/core/diff/side.cpp sends it
            undo.callback(signal.signal, signal.SIGUSR2, signal.signal(signal.SIGUSR2, end_the_call))
        for number, line in enumerate(channel):
            from ._roles.calling import call  # these import torch
            from ._roles.shared_objects import SharedObjects

            if number == 0:
                shared = SharedObjects()
                undo.callback(shared.forget)
                shared.keep_generators()
            if number < 2:  # the first call imports its libraries
                shared.keep_new()
                undo.enter_context(past_set_aside())
            request = json.loads(line)
            try:
                calling = True
                failure = call(functions[request["function"]], request["variables"], shared)
                calling = False
            except Stalled:
                calling, failure = False, traceback.format_exc()
            gc.collect()  # or the next call would take this one's objects for shared ones
            print(json.dumps({"status": int(bool(failure)), "output": failure}), file=channel, flush=True)
