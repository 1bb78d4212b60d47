"""With --allow inputs, gives a follower the leader's samples: what goes into the model, and what goes into the loss."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from .._link.micro_batches import LeaderBatch, MicroBatch, leaves
from .._measure.held import fetched
from .._measure.host import on_host
from .._measure.sums import is_plain
from .._torch.hooks import never_compile

TARGET = "piece/target"


def with_leaders_inputs(values: Any, named: Mapping[str, Any], leader: LeaderBatch, replica: int) -> Any:
    """`named` has the tensors of `values` under their names in the trace."""
    found = {f"input/{name}": each for name, each in leaves(named, "") if each.dim()}
    shared = {key: each for key, each in found.items() if key in leader.step}
    places = leader.next_rows(len(next(iter(shared.values()))), replica) if shared else None
    if places is None:
        return values
    given = {id(each): _rows_like(each, leader.step[key], places) for key, each in shared.items()}
    return tree_map_only(torch.Tensor, lambda each: given.get(id(each), each), values)


def _rows_like(own: torch.Tensor, led: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        if len(own) != len(places):
            return own
        given = fetched(led)[places].to(own.device, own.dtype)
        # What has been computed with a gradient keeps that.
        return own + (given - own.detach()) if own.requires_grad and own.shape == given.shape else given


class Targets(TorchFunctionMode):
    """Between the model's return and the backward pass, a target is a tensor with a row for each sample that was there
    before, and has no gradient. They are told apart by their kind, and then by the order of their first use."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._entered = undo.enter_context(ExitStack())
        self._call: tuple[MicroBatch, LeaderBatch | None, torch.Tensor | None] | None = None
        self._known = WeakIdKeyDictionary()  # with what takes their place, if anything
        self._kinds: Counter[str] = Counter()

    def after_model(
        self, micro_batch: MicroBatch, output: Any, leader: LeaderBatch | None, places: torch.Tensor | None
    ) -> None:
        self.leave()
        self._call = micro_batch, leader, places
        for _, each in leaves(output, ""):
            self._known[each] = None
        self._entered.enter_context(self)

    def before_backward(self) -> None:
        """A mode cannot be left within the call of backward."""
        self._call = None

    def leave(self) -> None:
        self._entered.close()
        self._call, self._known, self._kinds = None, WeakIdKeyDictionary(), Counter()

    @never_compile
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling() or self._call is None or getattr(func, "__name__", "") == "__get__":
            return func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            args, kwargs = tree_map_only(torch.Tensor, self._in_place_of, (args, kwargs or {}))
        result = func(*args, **kwargs)
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                self._known.setdefault(each, None)
        return result

    def _in_place_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor not in self._known and self._call is not None:
            micro_batch, leader, places = self._call
            self._known[tensor] = None
            if is_plain(tensor) and not tensor.requires_grad and tensor.dim() and len(tensor) == micro_batch.rows:
                kind = f"{'real' if tensor.is_floating_point() else 'whole'}.{tensor.dim()}"
                key = f"{TARGET}.{kind}.{self._kinds[kind]}"
                self._kinds[kind] += 1
                if leader is None:
                    micro_batch.tensors[key] = on_host(tensor)
                elif places is not None and key in leader.step:
                    self._known[tensor] = _rows_like(tensor, leader.step[key], places)
        given: torch.Tensor | None = self._known.get(tensor)
        return tensor if given is None else given
