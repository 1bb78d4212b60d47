"""A trace's folder."""

import hashlib
import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]

FORMAT = "lockstep-trace"
VERSION = 1
OWN_FILE = re.compile(r"trace\.json|(initial|step-\d+)\.safetensors|.*\.partial")


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A dense copy that later steps cannot change."""
    dense = tensor.detach().to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).to(
        "cpu", memory_format=torch.contiguous_format, copy=True
    )


def digest(tensor: torch.Tensor) -> int:
    """Sixty-three bits that stand for a tensor's bytes."""
    data = tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return int.from_bytes(hashlib.sha256(data.data).digest()[:8], "little") >> 1


def file_of(folder: Path, step: int) -> Path:
    """Step -1 is the initial state."""
    return folder / ("initial.safetensors" if step < 0 else f"step-{step:06}.safetensors")


class Writer:
    """Each file appears whole, and trace.json lists only steps that are there, so a kill leaves a readable trace."""

    def __init__(self, folder: Path, steps: int, overwrite: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        files = sorted(folder.iterdir(), key=lambda file: file.name != "trace.json")
        for file in files:
            if not OWN_FILE.fullmatch(file.name):
                raise FileExistsError(f"{folder} holds {file.name}, which is no part of a trace; name a new folder")
        if files and not overwrite:
            raise FileExistsError(f"{folder} holds a trace already; name another folder, or pass overwrite=True")
        for file in files:
            file.unlink()
        self._folder = folder.resolve()
        self._steps = steps
        self._next = -1

    def add(self, tensors: Tensors, header: dict[str, Any]) -> None:
        if self._next == 0:
            self._say_size(sum(tensor.nbytes for tensor in tensors.values()) * self._steps)
        partial = self._folder / "next.partial"
        save_file(tensors, partial)
        os.replace(partial, file_of(self._folder, self._next))
        self._next += 1
        partial.write_text(json.dumps({"format": FORMAT, "version": VERSION, "steps": self._next, **header}, indent=1))
        os.replace(partial, self._folder / "trace.json")

    def _say_size(self, needed: int) -> None:
        free = shutil.disk_usage(self._folder).free
        sizes = f"{self._steps} steps need about {max(needed / 1e6, 0.1):,.1f} MB in {self._folder}"
        sizes += f", and {free / 1e6:,.0f} MB are free"
        if needed > free:
            raise OSError(f"{sizes}; record fewer steps, or keep fewer tensors with only=")
        print(f"lockstep: {sizes}", file=sys.stderr)


class Leader:
    """The trace that a run follows."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        file = folder / "trace.json"
        if not file.is_file():
            raise FileNotFoundError(f"follow={folder} has no trace.json; record the fast run first")
        try:
            self.header: dict[str, Any] = json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"{file} is not JSON: {error}") from None
        if not isinstance(self.header, dict) or (self.header.get("format"), self.header.get("version")) != (
            FORMAT,
            VERSION,
        ):
            raise ValueError(f"{file} is no {FORMAT} of version {VERSION}")
        if self.header.get("only"):
            raise ValueError(f"follow={folder} was recorded with only=, so it lacks the state to follow")
        self._loaded: tuple[int, Tensors] | None = None

    def step(self, step: int) -> Tensors:
        if self._loaded is None or self._loaded[0] != step:
            tensors = load_file(file_of(self.folder, step))
            self._loaded = step, {unwrapped(key): tensor for key, tensor in tensors.items()}
        return self._loaded[1]


def unwrapped(name: str) -> str:
    """Without what DistributedDataParallel and torch.compile put into it."""
    return re.sub(r"(?<![^./])(module|_orig_mod)\.", "", name)
