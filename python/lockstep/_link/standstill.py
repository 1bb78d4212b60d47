"""While a run waits for its turn, the files are another run's. So its workers stop, and its threads keep off files."""

import functools
import os
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .file_guard import EVENTS, before_native_writes

READING = ("os.listdir", "os.scandir")  # an "open" is among the EVENTS


class _Threads:
    def __init__(self) -> None:
        self.waiter = 0
        self.may_go_on = threading.Event()
        self.may_go_on.set()
        sys.addaudithook(self._hear)

    def _hear(self, event: str, _: object) -> None:
        if event in EVENTS or event in READING:
            self.hold_back()

    def hold_back(self, _: object = None) -> None:
        if threading.get_ident() != self.waiter:
            self.may_go_on.wait()


_threads = functools.cache(_Threads)  # Python cannot take an audit hook away again


def _descendants() -> list[int]:
    children = defaultdict(list)
    for process in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            children[int(Path("/proc", process, "stat").read_bytes().rpartition(b")")[2].split()[1])].append(
                int(process)
            )
    found = [os.getpid()]
    for parent in found:
        found += children[parent]
    return found[1:]


def _signal(process: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(process, number)


@contextmanager
def standing_still() -> Iterator[None]:
    with ExitStack() as undo:
        if threading.active_count() > 1:
            threads = _threads()
            threads.waiter = threading.get_ident()
            threads.may_go_on.clear()
            undo.callback(threads.may_go_on.set)
            before_native_writes(undo, threads.hold_back)
        for process in _descendants():
            _signal(process, signal.SIGSTOP)
            undo.callback(_signal, process, signal.SIGCONT)
        yield
