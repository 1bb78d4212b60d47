"""Tells lockstep of each change to a file before it is made, where the kernel does not. lockstep keeps a copy, and puts
it back after the run. harness/core/guard/file_guard.cpp is the other end."""

import errno
import functools
import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

WRITE, ADD, REMOVE = b"0", b"1", b"2"
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def _absolute(path: Any, folder: int = -1) -> bytes:
    name = os.fsencode(path)
    if os.path.isabs(name):
        return name
    return os.path.join(os.getcwdb() if folder < 0 else os.fsencode(os.readlink(f"/proc/self/fd/{folder}")), name)


def _announce(change: bytes, path: Any, folder: int = -1, to: bytes = b"") -> None:
    address = os.environ.get("LOCKSTEP_FILES")
    if address is None or not isinstance(path, str | bytes | os.PathLike):
        return
    with ExitStack() as undo:
        try:
            request = change + _absolute(path, folder) + b"\0" + to
            place = os.open(os.path.dirname(address), os.O_PATH)  # a socket's own path is limited to 107 bytes
            undo.callback(os.close, place)
            guard = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            guard.settimeout(None)
            guard.connect(f"/proc/self/fd/{place}/{os.path.basename(address)}")
        except (FileNotFoundError, ConnectionRefusedError):  # this process has outlived the diff
            return
        guard.send(request)
        if guard.recv(1) != b"1":
            raise OSError(errno.EROFS, "lockstep could not keep a copy of it", path)


def _link(source: Any, name: Any, source_folder: int, folder: int) -> None:
    _announce(WRITE, source, source_folder)
    _announce(ADD, name, folder)


def _database(path: Any) -> None:
    if path not in ("", ":memory:"):
        for suffix in ("", "-journal", "-wal", "-shm"):
            _announce(WRITE, os.fsdecode(path) + suffix)


EVENTS: dict[str, Callable[..., None]] = {
    "open": lambda path, _, flags: _announce(WRITE, path) if flags & WRITING else None,
    "os.truncate": lambda path, _: _announce(WRITE, path),
    "os.chmod": lambda path, _, folder: _announce(WRITE, path, folder),
    "os.mkdir": lambda path, _, folder: _announce(ADD, path, folder),
    "os.symlink": lambda _, path, folder: _announce(ADD, path, folder),
    "os.link": _link,
    "os.remove": lambda path, folder: _announce(REMOVE, path, folder),
    "os.rmdir": lambda path, folder: _announce(REMOVE, path, folder),
    "os.rename": lambda path, to, folder, to_folder: _announce(REMOVE, path, folder, _absolute(to, to_folder)),
    "sqlite3.connect": _database,
}


@functools.cache
def guard_python_writers() -> None:
    """Python cannot take an audit hook away again. Outside a run it does nothing."""

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event in EVENTS:
            EVENTS[event](*arguments)

    sys.addaudithook(hear)


def guard_native_writers(undo: ExitStack) -> None:
    before_native_writes(undo, functools.partial(_announce, WRITE))


def before_native_writes(undo: ExitStack, hear: Callable[[Any], None]) -> None:
    """torch and safetensors write from C++ and Rust, past the audit hook. `hear` gets the path."""
    import safetensors.numpy
    import safetensors.torch

    from .._torch.patches import Patch, replace

    def guard(owner: object, name: str, keyword: str) -> None:
        real = getattr(owner, name)

        def tell_and_write(*args: Any, **kwargs: Any) -> Any:
            hear(args[1] if len(args) > 1 else kwargs.get(keyword))
            return real(*args, **kwargs)

        replace(undo, owner, name, tell_and_write)

    guard(*Patch.FILE_WRITER.target, "file_name")
    guard(*Patch.SCRIPT_SAVE.target, "f")
    for module in (safetensors, safetensors.numpy, safetensors.torch):
        guard(module, "serialize_file", "filename")
