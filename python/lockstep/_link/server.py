"""Answers for a run's tensors while it waits: to lockstep with sums, and to other runs with pieces."""

import json
import os
import selectors
import socket
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._measure.held import fetched, stand_in
from .._measure.reductions import REDUCTIONS
from .channel import LENGTH, Buffer, Elsewhere, address_in, copy

MOST_REQUEST_BYTES = 1 << 16


class Server:
    def __init__(self, room: str, own: Callable[[int], torch.Tensor], device: torch.device) -> None:
        self._room = room
        self._own = own
        self._device = device
        self._answers: dict[bytes, bytes] = {}  # several checks ask for the same sums
        self._buffers: dict[socket.socket, Buffer] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        with address_in(room) as address:
            self._listener.bind(address)
        self._listener.listen()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self._selector.close()
        self._listener.close()

    def forget(self) -> None:
        self._answers.clear()

    def serve(self, seconds: float) -> None:
        """Until nobody has asked for so long."""
        while ready := self._selector.select(seconds):
            self._attend(key.fileobj for key, _ in ready)

    def serve_until(self, other: socket.socket) -> None:
        """Until that can be read."""
        self._selector.register(other, selectors.EVENT_READ)
        try:
            while other not in (ready := [key.fileobj for key, _ in self._selector.select()]):
                self._attend(ready)
            self._attend(each for each in ready if each is not other)
        finally:
            self._selector.unregister(other)

    def _attend(self, ready: Iterable[object]) -> None:
        for each in ready:
            if each is self._listener:
                self._selector.register(self._listener.accept()[0], selectors.EVENT_READ)
            elif isinstance(each, socket.socket):
                self._hear(each)

    def _hear(self, client: socket.socket) -> None:
        try:
            line, descriptors, _, _ = socket.recv_fds(client, MOST_REQUEST_BYTES, 1)
            while line and not line.endswith(b"\n") and (more := client.recv(MOST_REQUEST_BYTES)):
                line += more
            if not line:
                raise ConnectionResetError
            for descriptor in descriptors:
                self._buffers[client] = Buffer(descriptor)
                os.close(descriptor)
            try:
                answer, sign = self._answer(line, client), 1
            except Exception:
                answer, sign = traceback.format_exc().encode(), -1
            client.sendall(LENGTH.pack(sign * len(answer)) + answer)
        except ConnectionError:  # its buffer stays, since a GPU may have pinned that
            self._selector.unregister(client)
            client.close()

    def _answer(self, line: bytes, client: socket.socket) -> bytes:
        if line in self._answers:
            return self._answers[line]
        request: dict[str, Any] = json.loads(line)
        work = request.pop("do", None)
        if work is None:
            return b""
        if work == "share":
            piece = self._own(request["number"]).view(-1).narrow(0, request["begin"], request["count"])
            copy(piece, self._buffers[client].view(piece.dtype, len(piece), piece.device))
            return b""
        places = [tuple(each) for each in request.pop("tensors")]
        size = request.pop("size")
        tensors = {place: self._tensor_at(size, *place) for place in places}
        if work == "fetch":
            values = fetched(tensors[places[0]])
            return values.to(torch.promote_types(values.dtype, torch.float32)).numpy().tobytes()
        sums = REDUCTIONS[work]([tensors[place] for place in places], self._device, **request)
        self._answers[line] = answer = sums.to("cpu", torch.float64).contiguous().numpy().tobytes()
        return answer

    def _tensor_at(self, size: int, room: str, number: int, dtype: str) -> torch.Tensor:
        if room == self._room:
            return self._own(number)
        return stand_in([size], getattr(torch, dtype), Elsewhere(room, number, getattr(torch, dtype)))
