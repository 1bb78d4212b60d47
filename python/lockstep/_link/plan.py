"""Which steps and tensors a recording keeps."""

import warnings
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from .files import Leader


@dataclass
class Plan:
    folder: Path
    steps: int
    start: int
    only: list[str]

    def keeps(self, key: str) -> bool:
        own = key.split("/", 2)[2] if key.startswith("replica/") else key
        return not self.only or key.startswith(("draw/", "cut/")) or any(fnmatchcase(own, glob) for glob in self.only)

    def keeps_for_its_gradient(self, key: str) -> bool:
        """A follower takes the leader's weights, so without these nothing would judge the update."""
        kind, _, name = key.partition("/")
        name = name.rpartition("/")[0] if kind == "optim" else name
        return kind in ("param", "optim") and not self.keeps(key) and self.keeps(f"grad/{name}")


def plan_of(folder: Path, steps: int, start: int | None, only: list[str], leader: Leader | None) -> Plan:
    if start is not None and (not isinstance(start, int) or start < 0):
        raise ValueError(f"start={start!r} is not allowed; use a whole number from 0")
    if leader is None:
        return Plan(folder, steps, start or 0, only)
    if leader.folder.is_relative_to(folder.resolve()):
        raise ValueError(f"a run cannot follow the trace that it writes, {folder}")
    first, recorded = leader.header.get("start", 0), leader.steps
    if start not in (None, first):
        raise ValueError(f"start={start} is not {first}, where {leader.folder} starts")
    if recorded < 1:
        raise ValueError(f"{leader.folder} has no step to follow")
    if recorded < steps:
        warnings.warn(f"{leader.folder} has only {recorded} steps to follow, of {steps}", stacklevel=4)
    return Plan(folder, min(steps, recorded), first, only)
