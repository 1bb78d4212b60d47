"""Finds the line of the user's code, or of a library's, that has called into torch."""

import inspect
from pathlib import Path

import torch

LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", "/deepspeed/")


def calling_line(wrappers: tuple[str, ...] = ()) -> tuple[Path, int]:
    """Files whose names end in one of the `wrappers` do not count either."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        file = frame.f_code.co_filename
        if not any(folder in file for folder in LIBRARIES) and not file.endswith(wrappers):
            break
        frame = frame.f_back
    return (Path(frame.f_code.co_filename), frame.f_lineno) if frame is not None else (Path(), 0)


def line_of_call() -> str:
    file, line = calling_line()
    return f"{file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file}:{line}"
