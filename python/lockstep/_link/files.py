"""A trace's folder."""

import functools
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from .._measure.digests import digest
from .._measure.held import stand_in
from .._measure.host import Tensors
from .._torch.names import unwrapped
from .channel import Elsewhere
from .holder import Place
from .turns import Turns

FORMAT = "lockstep-trace"
VERSION = 2
OWN_FILE = re.compile(r"trace\.json|(initial|step-\d+)\.safetensors|.*\.partial")
OWN_FOLDER = re.compile(r"float64|lowered|cuts|near|rounded|(probe|repeat)-\d+")
ENTERING = "entering/"
FEWEST_SHARED_BYTES = 256  # a smaller tensor takes no more room than the reference to it would


def file_of(folder: Path, step: int) -> Path:
    """Step -1 is the initial state."""
    return folder / ("initial.safetensors" if step < 0 else f"step-{step:06}.safetensors")


def content_of(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)} {digest(tensor)}"


class Writer:
    """Each file appears whole, and trace.json lists only steps that are there, so a kill leaves a readable trace."""

    def __init__(self, folder: Path, steps: int, overwrite: bool, quiet: bool) -> None:
        """With `quiet`, lockstep has chosen the folder, and whatever is in it belongs to its other runs."""
        folder.mkdir(parents=True, exist_ok=True)
        files = sorted(
            () if quiet else folder.rglob("*"), key=lambda file: (file != folder / "trace.json", -len(file.parts))
        )
        for file in files:
            if not (OWN_FOLDER if file.is_dir() else OWN_FILE).fullmatch(file.name):
                stranger = file.relative_to(folder)
                raise FileExistsError(f"{folder} holds {stranger}, which is no part of a trace; name a new folder")
        if files and not overwrite:
            raise FileExistsError(f"{folder} holds a trace already; name another folder, or pass overwrite=True")
        for file in files:
            file.rmdir() if file.is_dir() and not file.is_symlink() else file.unlink()
        self._folder = folder.resolve()
        self._steps = steps
        self._quiet = quiet
        self._next = -1
        self._header: dict[str, Any] = {}
        self._held: dict[str, tuple[str, int, str]] = {}  # of the last file's keys: the content, and where it is

    def add(
        self,
        tensors: Tensors,
        header: dict[str, Any],
        leader: str | None,
        as_leader: Collection[str],
        places: dict[str, Place],
    ) -> None:
        """`leader` is the fingerprint of the file that this step followed, and `as_leader` the keys left to it. Of a
        tensor that a process holds at one of the `places`, the file has only the dtype."""
        held: dict[str, tuple[str, int, str]] = {}
        stored: Tensors = {}
        twins: dict[str, str] = {}  # one layer's output is often the next one's input
        for key, given in tensors.items():
            tensor = torch.empty(0, dtype=given.dtype, device="cpu") if key in places else given.cpu()
            content = content_of(tensor)
            if key.startswith("export/"):
                earlier = held.get("param/" + key.removeprefix("export/"))
            elif key.startswith("cut/"):
                earlier = held.get(twins.setdefault(content, key))
                tensor = tensor.clone() if tensor.nbytes < FEWEST_SHARED_BYTES else tensor  # safetensors refuses twins
            else:
                earlier = self._held.get(key.removeprefix(ENTERING))
            if earlier is not None and earlier[0] == content and tensor.nbytes >= FEWEST_SHARED_BYTES:
                held[key] = earlier
            else:
                held[key], stored[key] = (content, self._next, key), tensor
        taken = sorted((key, held[key][0]) for key in held if not key.startswith((ENTERING, "eval/", "export/")))
        unchanged = {key: held[key][1:] for key in held if key not in stored}
        metadata = {
            "fingerprint": hashlib.sha256(repr(taken).encode()).hexdigest()[:16],
            "leader": leader,
            "unchanged": json.dumps(unchanged) if unchanged else None,
            "held": json.dumps(places) if places else None,
            "as_leader": json.dumps(list(as_leader)) if as_leader else None,
        }
        if self._next == 0:
            self._say_size(sum(tensor.nbytes for tensor in stored.values()) * self._steps)
        partial = self._folder / "next.partial"
        save_file(stored, partial, {field: text for field, text in metadata.items() if text is not None})
        os.replace(partial, file_of(self._folder, self._next))
        self._next += 1
        self._held, self._header = held, header
        self._save_header(closed=self._next == self._steps)

    def amend(self, header: dict[str, Any]) -> None:
        self._header = header
        self._save_header(closed=self._next == self._steps)

    def shorten(self, steps: int) -> None:
        self._steps = steps
        self._save_header(closed=self._next == steps)

    @property
    def is_short(self) -> bool:
        return 0 <= self._next < self._steps

    def close(self) -> None:
        """Says that the loop ended of its own accord. Without this, no comparison of a short trace passes."""
        if self.is_short:
            self._save_header(closed=True)

    def _save_header(self, closed: bool) -> None:
        own = {"format": FORMAT, "version": VERSION, "steps": self._next, "asked": self._steps, "closed": closed}
        partial = self._folder / "next.partial"
        partial.write_text(json.dumps(own | self._header, indent=1))
        os.replace(partial, self._folder / "trace.json")

    def _say_size(self, needed: int) -> None:
        free = shutil.disk_usage(self._folder).free
        sizes = f"{self._steps} steps need about {max(needed / 1e6, 0.1):,.1f} MB in {self._folder}"
        sizes += f", and {free / 1e6:,.0f} MB are free"
        if needed > free:
            remedy = "set TMPDIR to a larger disk" if self._quiet else "keep fewer tensors with only="
            raise OSError(f"{sizes}; record fewer steps, or {remedy}")
        if not self._quiet:
            print(f"lockstep: {sizes}", file=sys.stderr)


class Leader:
    """The trace that a run follows."""

    def __init__(self, folder: Path, turns: Turns | None = None) -> None:
        """With `turns`, it is still being written, and holds its large tensors."""
        self._turns = turns
        self.folder = folder.resolve()
        file = folder / "trace.json"
        if not file.is_file():
            raise FileNotFoundError(f"follow={folder} has no trace.json; record the fast run first")
        try:
            self.header: dict[str, Any] = json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"{file} is not JSON: {error}") from None
        if not isinstance(self.header, dict) or self.header.get("format") != FORMAT:
            raise ValueError(f"{file} is no {FORMAT}")
        if self.header.get("version") not in range(1, VERSION + 1):
            raise ValueError(f"{file} has version {self.header.get('version')}; this recorder reads up to {VERSION}")
        if self.header.get("only"):
            raise ValueError(f"follow={folder} was recorded with only=, so it lacks the state to follow")
        self.twin = Leader(Path(self.header["twin"])) if "twin" in self.header else None
        self._loaded: tuple[int, Tensors] | None = None
        self._mapped = functools.lru_cache(maxsize=8)(self._open)

    @property
    def steps(self) -> int:
        """Those that it has, or means to have."""
        return int(self.header.get("asked" if self._turns and not self.header["closed"] else "steps", 0))

    def wait_for(self, step: int) -> None:
        if self._turns is not None and self.header["steps"] <= step < self.steps:
            self._turns.wait_for_leader(self.header["start"] + step)
            self.header = json.loads((self.folder / "trace.json").read_bytes())
            self.header["closed"] |= self.header["steps"] <= step

    def step(self, step: int) -> Tensors:
        if self._loaded is None or self._loaded[0] != step:
            tensors = load_file(file_of(self.folder, step))
            for key, (earlier, there) in json.loads(self._metadata(step).get("unchanged", "{}")).items():
                tensors[key] = self._mapped(earlier).get_tensor(there)
            for key, (room, number, shape, finite) in json.loads(self._metadata(step).get("held", "{}")).items():
                dtype, is_held = tensors[key].dtype, functools.partial(self._holds, key, step)
                tensors[key] = stand_in(shape, dtype, Elsewhere(room, number, dtype, finite, is_held))
            if self.twin is not None:
                for key in json.loads(self._metadata(step).get("as_leader", "[]")):
                    tensors[key] = self.twin.step(step)[key]
            self._loaded = step, {unwrapped(key): tensor for key, tensor in tensors.items()}
        return self._loaded[1]

    def _holds(self, key: str, step: int) -> bool:
        return self._turns is not None and self._turns.now().needs(key, self.header["start"] + step, step < 0)

    def fingerprint(self, step: int) -> str | None:
        return self._metadata(step).get("fingerprint")

    def _metadata(self, step: int) -> dict[str, str]:
        return (self._mapped(step).metadata() or {}) if self.header["version"] > 1 else {}

    def _open(self, step: int) -> Any:
        return safe_open(file_of(self.folder, step), "pt")
