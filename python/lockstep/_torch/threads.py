"""A mode of torch holds for one thread, and DataParallel computes on others."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from .patches import replace


def in_other_threads(undo: ExitStack, scope: Callable[[], AbstractContextManager[object]]) -> None:
    """Around each thread that starts from now on, and each task of a pool, whose threads may be older."""
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    def within(work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with scope():
            return work(*args, **kwargs)

    def start_within(thread: threading.Thread) -> None:
        thread.run = partial(within, thread.run)  # type: ignore[method-assign]
        start(thread)

    def submit_within(pool: ThreadPoolExecutor, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, within, work, *args, **kwargs)

    replace(undo, threading.Thread, "start", start_within)
    replace(undo, ThreadPoolExecutor, "submit", submit_within)
