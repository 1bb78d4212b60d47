"""What becomes of the tensors at the cuts: a leader keeps them, and a follower swaps them for the leader's."""

import torch

from .._link.micro_batches import LeaderBatch
from .._measure.held import fetched, is_gone
from .._measure.host import Tensors
from .fp8 import Formats
from .gathered import places_among

ONLY_PRODUCTS = "cut/products@only"  # in the step of a leader whose code is compiled
IN_FP8 = "fp8"  # after the name of a weight that is multiplied in FP8, or of a cut that is rounded to it


class Keeper:
    writes = False

    def __init__(self, kept: Tensors) -> None:
        self._kept = kept

    def visit(self, name: str, values: torch.Tensor) -> None:
        self._kept[name] = values

    def forget(self, name: str) -> None:
        """A leader is offered nothing."""

    def called(self, operator: str) -> None:
        """A leader's operators are not asked for."""

    def computed_with(self, parameter: str) -> None:
        """Nor is this."""

    def wants_returned(self, name: str, changed: bool) -> bool:
        return changed

    def leader_has(self, call: str) -> bool:
        return False

    def used_fp8(self, weight: str) -> None:
        self._kept[f"{weight}/{IN_FP8}"] = torch.tensor(1, device="cpu")

    def fp8_of(self, weight: str) -> None:
        """A leader imitates nothing."""


class Follower:
    """Keeps its own tensors under the leader's keys. It shares none, unless it has whole micro-batches."""

    writes = True

    def __init__(
        self, own: Tensors, leader: LeaderBatch, places: torch.Tensor | None, reach: float, imitates_fp8: bool
    ) -> None:
        self._own = own
        self._step = leader.step
        self._reach = reach
        self._imitates_fp8 = imitates_fp8
        self._formats = Formats.of(leader.step)
        self._calls = {key.removeprefix("cut/").rpartition("/")[0] for key in leader.step if key.startswith("cut/")}
        self._parts: list[int] = []
        self._regrouped: dict[str, int] = {}  # for a layer, its first call in another shape than the leader's
        self._gathered: dict[str, torch.Tensor] = {}  # for a call, the own rows that the leader has
        self._order: torch.Tensor | None = None  # for each own row, its place among those of the parts
        if places is None:
            return
        parts = torch.repeat_interleave(torch.tensor(leader.rows))[places].unique().tolist()
        if sum(leader.rows[part] for part in parts) == len(places):
            self._parts = parts
            self._order = None if bool((places.diff() > 0).all()) else places.argsort().argsort()

    def visit(self, name: str, values: torch.Tensor) -> torch.Tensor | None:
        self._own.setdefault(f"cut/{name}@order", torch.tensor(len(self._own), device="cpu"))
        keys = [f"cut/{name}@{part}" for part in self._parts]
        if not keys or not all(key in self._step and not is_gone(self._step[key]) for key in keys):
            return None
        led, shape = [self._step[key] for key in keys], values.shape
        # Compiled code has the tokens of all samples as the rows of one matrix.
        if (
            ONLY_PRODUCTS in self._step
            and values.dim() != led[0].dim()
            and values.numel() == sum(map(torch.numel, led))
        ):
            values = values.view(-1, *led[0].shape[1:])
        axis = self._joining_axis(led, values.shape)
        layer, call, _ = name.rsplit("/", 2)
        if axis is None:
            self._regrouped.setdefault(layer, int(call))
        # Where one call does the work of two, the later ones no longer count alike.
        if int(call) > self._regrouped.get(layer, int(call)):
            return None
        if axis is None:
            return None if self.leader_has(f"{layer}/{int(call) + 1}") else self._visit_rows(name, keys, values)
        led = [fetched(each, values.device) for each in led]
        whole, in_its_order = led[0] if len(led) == 1 else torch.cat(led, axis), values
        if self._order is not None:
            whole = _rows_at(whole, axis, self._order)
        if (dtype := self._rounded_to(name)) is not None:
            self._own[f"cut/{name}/{IN_FP8}@step"] = torch.tensor(1, device="cpu")
            in_its_order = _as_near_as_rounding_goes(values.float(), whole.float(), dtype)
        if self._order is not None:
            in_its_order = _rows_at(in_its_order, axis, self._order.argsort())
        parts = in_its_order.split([each.shape[axis] for each in led], axis)
        self._own.update({key: part.contiguous() for key, part in zip(keys, parts, strict=True)})
        return whole.reshape(shape) if dtype is None and self._is_in_reach(whole, values) else None

    def _visit_rows(self, name: str, keys: list[str], values: torch.Tensor) -> torch.Tensor | None:
        """The leader may have only some of the rows, in any order. What goes in is then its own copy, whose gradient
        is only a part."""
        call, _, role = name.rpartition("/")
        shapes = [self._step[key].shape for key in keys]
        if any(len(shape) not in (2, 3) or shape[-1] != values.shape[-1] for shape in [values.shape, *shapes]):
            return None
        is_gradient = ".grad" in role
        if self._rounded_to(name) or (is_gradient and (role.startswith("in") or call not in self._gathered)):
            return None
        led = torch.cat([fetched(self._step[key], values.device).flatten(0, -2) for key in keys])
        rows = values.flatten(0, -2)
        places = self._gathered[call] if call in self._gathered else places_among(led, rows)
        if places is None or len(places) != len(led) or places.max() >= len(rows):
            return None
        self._gathered[call] = places
        parts = rows[places].split([shape[:-1].numel() for shape in shapes])
        self._own.update({key: part.reshape(shape) for key, part, shape in zip(keys, parts, shapes, strict=True)})
        if not self._is_in_reach(led, rows[places]):
            return None
        return rows.float().index_copy(0, places, led.float()).view(values.shape)

    def _is_in_reach(self, led: torch.Tensor, own: torch.Tensor) -> bool:
        return not self._reach or bool((led.float() - own.float()).norm() <= self._reach * own.float().norm())

    def _rounded_to(self, name: str) -> torch.dtype | None:
        """Compiled code shows what goes into a product only when that has been rounded."""
        weight, _, _, role = name.rsplit("/", 3)
        if self._formats is None or ONLY_PRODUCTS not in self._step or not self._is_in_fp8(weight):
            return None
        is_gradient = role.startswith("out") and ".grad" in role
        return self._formats.forward if role == "in" else self._formats.backward if is_gradient else None

    def _is_in_fp8(self, weight: str) -> bool:
        return any(f"cut/{weight}/{IN_FP8}@{part}" in self._step for part in self._parts or [0])

    def forget(self, name: str) -> None:
        for part in self._parts:
            self._own.pop(f"cut/{name}@{part}", None)

    def called(self, operator: str) -> None:
        if (key := f"cut/{operator}@called") not in self._own:
            self._own[key] = torch.tensor(1, device="cpu")

    def computed_with(self, parameter: str) -> None:
        self._own[f"cut/{parameter}/computed@step"] = torch.tensor(1, device="cpu")

    def wants_returned(self, name: str, changed: bool) -> bool:
        return any(f"cut/{name}@{part}" in self._step for part in self._parts)

    def leader_has(self, call: str) -> bool:
        return call in self._calls

    def used_fp8(self, weight: str) -> None:
        """Its own FP8 is in its truth too."""

    def fp8_of(self, weight: str) -> Formats | None:
        return self._formats if self._imitates_fp8 and self._is_in_fp8(weight) else None

    def _joining_axis(self, parts: list[torch.Tensor], whole: torch.Size) -> int | None:
        for axis, length in enumerate(whole):
            rest = {(part.dim(), *part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}
            if (
                rest == {(len(whole), *whole[:axis], *whole[axis + 1 :])}
                and sum(part.shape[axis] for part in parts) == length
                and (self._order is None or length % len(self._order) == 0)
            ):
                return axis
        return None


def _rows_at(tensor: torch.Tensor, axis: int, rows: torch.Tensor) -> torch.Tensor:
    return (
        torch.unflatten(tensor, axis, (len(rows), -1))
        .index_select(axis, rows.to(tensor.device))
        .flatten(axis, axis + 1)
    )


def _as_near_as_rounding_goes(own: torch.Tensor, led: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """What is left between the two is no rounding, whatever the scale was."""
    slack = led.abs() * (torch.finfo(dtype).eps / 2)
    return own + (led - own).clamp(-slack, slack).nan_to_num(0, 0, 0)
