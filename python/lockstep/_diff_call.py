"""The function `diff_call`. The program leads, and asks this process to call both sides."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from ._result import Result, flags_of_waivers, run_program


def diff_call(
    plain: Callable[..., Any],
    fast: Callable[..., Any],
    examples: tuple[Any, ...] | list[tuple[Any, ...]],
    speed: bool = True,
    max_resolution: float | None = None,
    *,
    precision: str | None = None,
    derive: bool = True,
    save: str | os.PathLike[str] | None = None,
    allow: str | Iterable[str] = (),
    name: str | None = None,
    tolerance: Iterable[tuple[str, float, str]] = (),
    known_failure: str | None = None,
) -> Result:
    """Holds a fast function or module to a plain one: its outputs, and the gradient of all that requires one.

    Args:
        plain: the reference. It is also run in float64.
        fast: the candidate, such as a kernel or a rollout engine.
        examples: one tuple of arguments, or a list of such tuples.
        speed: whether to time both, if they agree.
        max_resolution: a pass that could have missed a larger relative error is inconclusive; by default 0.1.
        precision: a narrower format that `fast` is meant to compute in, such as "tf32" or "bfloat16". Autocast and
            weights of 16 bits are seen without it.
        derive: whether to try other strides, sizes, scales and weights than the examples have, and calls that overlap.
        save: a file for the arguments of a divergence. `torch.load` gives them back, as an example.
        allow: kinds of things that may stay unjudged, such as "coarse"; one word or several.
        name: of the case, in the report.
        tolerance: for each, a glob of keys, the relative gap that they may have, and the reason.
        known_failure: the reason why this pair is expected to diverge.
    """
    import torch

    from ._calls.answers import Answers
    from ._watch.precision import FORMATS

    for role, side in (("plain", plain), ("fast", fast)):
        if not callable(side):
            raise TypeError(f"{role} must be a function or a module, not {type(side).__name__}")
    given = examples if isinstance(examples, list) else [examples]
    if not given or not all(isinstance(each, tuple) for each in given):
        found = next((type(each).__name__ for each in given if not isinstance(each, tuple)), "an empty list")
        raise TypeError(f"an example must be a tuple of arguments, such as (x,), and not {found}")
    if precision is not None and precision not in FORMATS:
        raise ValueError(f"precision={precision!r} is not one of {', '.join(FORMATS)}")
    values = {"max-resolution": max_resolution, "name": name}
    flags = [f"--{flag}={value}" for flag, value in values.items() if value is not None]
    flags += flags_of_waivers(allow, tolerance, known_failure) + ["--no-speed"] * (not speed)
    with ExitStack() as undo:
        answers = Answers(undo, plain, fast, given, precision, derive)
        result = run_program(lambda room: [*flags, f"--calls={room}"], _names(plain, fast), answers.serve)
    if (shown := result.to_dict().get("first", {}).get("input")) is not None:
        result.arguments = answers.arguments_of(shown["place"], shown["draw"])
        if save is not None:
            torch.save(result.arguments, save)
    return result


def _names(*sides: object) -> list[str]:
    return [str(getattr(each, "__name__", type(each).__name__)) for each in sides]
