"""Reads the tensors that another run holds, through a buffer of fixed size that the two processes share.

A request is a line of JSON. An answer is its length, which is negative for an error's text, and its bytes.
"""

import ctypes
import functools
import json
import mmap
import os
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

BUFFER_BYTES = 64 << 20
SHARE_IN_CACHE = 16  # a reader on the host uses so small a part of it, which stays in the cache
CLOSE_ON_EXEC = 1
LENGTH = struct.Struct("<q")


@contextmanager
def address_in(room: str) -> Iterator[str]:
    """A socket's path is limited to 107 bytes, so it goes by way of the folder's descriptor."""
    folder = os.open(room, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/tensors"
    finally:
        os.close(folder)


def copy(source: torch.Tensor, into: torch.Tensor) -> None:
    """On the host with one thread, since the idle threads of the two processes would spin in each other's way."""
    if source.is_cpu and into.is_cpu and source.dtype == into.dtype:
        ctypes.memmove(into.data_ptr(), source.data_ptr(), source.nbytes)
    else:
        into.copy_(source)


class Buffer:
    """A file in memory, which does not count against the small /dev/shm of a container."""

    def __init__(self, descriptor: int) -> None:
        self._bytes = torch.frombuffer(mmap.mmap(descriptor, BUFFER_BYTES), dtype=torch.uint8)
        self._is_pinned = False

    def view(self, dtype: torch.dtype, count: int, partner: torch.device) -> torch.Tensor:
        if partner.type == "cuda" and not self._is_pinned:
            self._is_pinned = True
            torch.cuda.cudart().cudaHostRegister(self._bytes.data_ptr(), BUFFER_BYTES, 0)
        return self._bytes[: count * dtype.itemsize].view(dtype)


class _Line:
    def __init__(self, room: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        with address_in(room) as address:
            self._socket.connect(address)
        descriptor = ctypes.CDLL(None).memfd_create(b"lockstep", CLOSE_ON_EXEC)  # conda's os module lacks it
        os.ftruncate(descriptor, BUFFER_BYTES)
        self.buffer = Buffer(descriptor)
        socket.send_fds(self._socket, [b"{}\n"], [descriptor])
        os.close(descriptor)
        self._answers = self._socket.makefile("rb")
        self._await()

    def ask(self, request: dict[str, Any]) -> None:
        self._socket.sendall(json.dumps(request).encode() + b"\n")
        self._await()

    def _await(self) -> None:
        (length,) = LENGTH.unpack(self._answers.read(LENGTH.size))
        if length < 0:
            raise RuntimeError(self._answers.read(-length).decode())


_line_to = functools.cache(_Line)


@dataclass(frozen=True)
class Elsewhere:
    room: str  # the folder of the run that holds it
    number: int
    dtype: torch.dtype
    is_finite: bool = field(default=False, compare=False)
    is_held: Callable[[], bool] = field(default=lambda: True, compare=False)

    @property
    def is_gone(self) -> bool:
        return self.number < 0 or not self.is_held()

    def read(self, begin: int, into: torch.Tensor) -> None:
        line = _line_to(self.room)
        for piece in into.split(BUFFER_BYTES // self.dtype.itemsize // (SHARE_IN_CACHE if into.is_cpu else 1)):
            line.ask({"do": "share", "number": self.number, "begin": begin, "count": len(piece)})
            copy(line.buffer.view(self.dtype, len(piece), into.device), piece)
            begin += len(piece)
