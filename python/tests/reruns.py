"""Holds two trainings to each other as `diff` does, in this process, so that no run waits for its imports."""

from functools import partial

from lockstep._diff import run_diff


def rerun(plain, fast, max_resolution=1e300, flags=()):
    """The case of the result."""
    flags = ["--no-speed", "--steps", str(plain.steps), "--max-resolution", str(max_resolution), *flags]
    return run_diff(partial(plain.record, "unused"), partial(fast.record, "unused"), flags).to_dict()
