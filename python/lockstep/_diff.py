"""The function `diff`. The program leads, and asks this process to call the sides that are functions."""

import copy
import gc
import json
import signal
import socket
import subprocess
import tempfile
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from ._find.census import past_set_aside
from ._program import program

Side = str | Callable[[], object]


class Stalled(BaseException):
    """Ends a function that has taken no step in time."""


class Result:
    """What `diff` found. As a string, it is the report."""

    def __init__(self, case: dict[str, Any], report: str) -> None:
        self._case = case
        self._report = report

    @property
    def verdict(self) -> str:
        """One of "identical", "equivalent", "diverged", "inconclusive" and "error"."""
        return str(self._case["verdict"])

    def to_dict(self) -> dict[str, Any]:
        """The case's entry in the JSON result."""
        return copy.deepcopy(self._case)

    def assert_equivalent(self) -> None:
        """Raises an AssertionError with the report, unless the verdict is a pass."""
        __tracebackhide__ = True
        if self.verdict not in ("identical", "equivalent"):
            raise AssertionError(self._report)

    def __str__(self) -> str:
        return self._report

    def __repr__(self) -> str:
        return f"<lockstep.Result: {self.verdict}>"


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
    flags += [f"--allow={kind}" for kind in (allow.replace(",", " ").split() if isinstance(allow, str) else allow)]
    flags += ["--no-speed"] * (not speed) + ["--no-logic"] * (not logic) + ["--strict"] * strict
    for keys, gap, reason in tolerance:
        flags += ["--tolerance", "*", keys, str(gap), reason]
    if known_failure is not None:
        flags += ["--known-failure", "*", known_failure]
    return run_diff(reference, candidate, flags)


def run_diff(reference: Side, candidate: Side | None, flags: list[str]) -> Result:
    sides = {"candidate": reference} if candidate is None else {"reference": reference, "candidate": candidate}
    for role, side in sides.items():
        if not isinstance(side, str) and not callable(side):
            raise TypeError(f"the {role} must be a shell command or a function, not {type(side).__name__}")
    functions = {role: side for role, side in sides.items() if not isinstance(side, str)}
    names = [side if isinstance(side, str) else getattr(side, "__name__", role) for role, side in sides.items()]
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        result, report, errors = (Path(folder, name) for name in ("result.json", "report", "errors"))
        words = [program(), "diff", *flags, f"--json={result}", f"--channel={theirs.fileno()}"]
        words += [*(f"--function={role}" for role in functions), "--", *names]
        with report.open("w") as out, errors.open("w") as error:
            process = subprocess.Popen(words, stdout=out, stderr=error, pass_fds=[theirs.fileno()])
        theirs.close()
        try:
            with ours.makefile("rw") as channel:
                _serve(channel, functions, may_stall=any(flag.startswith("--timeout") for flag in flags))
        except BaseException:
            process.terminate()
            raise
        finally:
            ours.close()
            process.wait()
        if not result.exists():
            said = errors.read_text(errors="replace").strip()
            if process.returncode == 2:
                raise ValueError(said.rpartition("error: ")[2])
            raise RuntimeError(f"{words[0]} ended with status {process.returncode}: {said}")
        text = report.read_text(errors="replace").strip().rpartition("\n")[0].strip()  # without the count of cases
        return Result(json.loads(result.read_bytes())["cases"][0], text)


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
