"""Finds the objects that a script has made and never handed over."""

import gc
from collections.abc import Callable
from itertools import compress
from typing import Any


def instances(wanted: Callable[[type], bool]) -> list[Any]:
    """A process has a million objects, so only their few thousand types are asked."""
    objects = gc.get_objects()
    kinds = list(map(type, objects))
    chosen = {id(kind) for kind in dict(zip(map(id, kinds), kinds, strict=True)).values() if wanted(kind)}
    return list(compress(objects, map(chosen.__contains__, map(id, kinds))))
