"""Holds a fast PyTorch training to a plain one."""

from typing import TYPE_CHECKING, Any

from ._diff import diff
from ._diff_call import diff_call
from ._result import Result

if TYPE_CHECKING:
    from ._recorder import record

__all__ = ["Result", "diff", "diff_call", "record"]


def __getattr__(name: str) -> Any:
    """Only recording needs torch, which takes seconds to import."""
    if name != "record":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._recorder import record

    return record
