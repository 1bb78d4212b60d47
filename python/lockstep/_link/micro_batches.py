"""A step's batch may pass through the model in micro-batches: one for each replica and micro-batch."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from .._measure.digests import digest
from .._measure.host import Tensors, copy_of, on_host

UNIQUE_BITS = 60  # with fewer, two draws may be equal by chance
NEAR = 0.05  # inputs that the loop has computed in 16 bits are this close to the plain loop's


@dataclasses.dataclass
class Draw:
    kind: str
    law: tuple[float, ...]  # the distribution's parameters
    values: torch.Tensor  # in a kind that ends in -given, the last axis adds the tensors that decide the distribution
    rank: int
    group: int  # changes with each call of the model, and after each backward pass

    def is_unique(self, elements: int | None = None) -> bool:
        bits = 0.0 if self.kind.endswith("-given") or self.kind == "geometric" else 8.0
        if self.kind == "bernoulli":
            bits = -math.log2(self.law[0] ** 2 + (1 - self.law[0]) ** 2) if self.law else 0
        elif self.kind in ("random", "randperm"):
            choices = self.law[1] - self.law[0] if len(self.law) == 2 else self.law[0] / math.e if self.law else 2**63
            bits = math.log2(max(choices, 1))
        return bits * (elements or self.values.numel()) >= UNIQUE_BITS

    def key(self, number: int, piece: int) -> str:
        return f"drawn/{number}/{piece}/{self.rank}/{self.group}/{self.kind}/{' '.join(map(repr, self.law))}"

    @staticmethod
    def from_key(key: str, values: torch.Tensor) -> tuple[int, int, "Draw"]:
        _, number, piece, rank, group, kind, law = key.split("/")
        return int(number), int(piece), Draw(kind, tuple(map(float, law.split())), values, int(rank), int(group))


@dataclasses.dataclass
class MicroBatch:
    """One call of the model."""

    training: bool
    replica: int = 0
    rows: int = 0
    tensors: Tensors = dataclasses.field(default_factory=dict)  # with a row a sample
    omitted: set[str] = dataclasses.field(default_factory=set)  # keys of those that have no such rows
    draws: list[Draw] = dataclasses.field(default_factory=list)
    digests: list[int] = dataclasses.field(default_factory=list)
    cuts: Tensors = dataclasses.field(default_factory=dict)  # of a leader

    def add(self, kind: str, values: Any, batch_dim: int) -> None:
        for name, tensor in leaves(values, ""):
            key = f"{kind}/{name or 0}"
            is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
            if is_wrapped or tensor.layout != torch.strided or tensor.dim() <= batch_dim:
                self.omitted.add(key)
                continue
            self.rows = self.rows or tensor.shape[batch_dim]
            if tensor.shape[batch_dim] == self.rows:
                self.tensors[key] = (on_host if kind == "input" else copy_of)(tensor.movedim(batch_dim, 0))
            else:
                self.omitted.add(key)


def items_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """None if it is no container."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if dataclasses.is_dataclass(value):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    return None


def leaves(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
        return
    for part, item in items_of(value) or ():
        yield from leaves(item, f"{name}.{part}" if name else str(part))


def join(micro_batches: list[MicroBatch], outside: list[Draw]) -> tuple[Tensors, set[str]]:
    """The whole batch, and the keys that could not be joined. The rest is for a run that follows this one."""
    joined: Tensors = {}
    omitted = {key for micro_batch in micro_batches for key in micro_batch.omitted}
    for key in {key: None for micro_batch in micro_batches for key in micro_batch.tensors}:
        parts = [micro_batch.tensors.get(key) for micro_batch in micro_batches]
        present = [part for part in parts if part is not None]
        if len(present) == len(parts) and len({part.shape[1:] for part in present}) == 1:
            joined[key] = (
                present[0] if len(present) == 1 else torch.cat([each.to(present[0].device) for each in present])
            )
        else:
            omitted.add(key)
    for draw in range(max((len(micro_batch.digests) for micro_batch in micro_batches), default=0)):
        joined[f"draw/{draw}"] = torch.tensor(
            [micro_batch.digests[draw] for micro_batch in micro_batches if draw < len(micro_batch.digests)]
        )
    if micro_batches:
        joined["piece/rows"] = torch.tensor([micro_batch.rows for micro_batch in micro_batches])
        joined["piece/replica"] = torch.tensor([micro_batch.replica for micro_batch in micro_batches])
    for place, micro_batch in enumerate(micro_batches):
        joined.update({f"cut/{name}@{place}": values for name, values in micro_batch.cuts.items()})
    draws = [(place, draw) for place, micro_batch in enumerate(micro_batches) for draw in micro_batch.draws]
    draws = sorted([*draws, *((-1, draw) for draw in outside)], key=lambda each: (each[1].rank, each[1].group))
    joined.update({draw.key(number, place): draw.values for number, (place, draw) in enumerate(draws)})
    return joined, omitted


def _samples(tensors: Tensors, keys: list[str]) -> list[tuple[int, ...]]:
    # One run may be in float32 and the other in float64.
    columns = [tensors[key].float() if tensors[key].is_floating_point() else tensors[key].long() for key in keys]
    return [tuple(digest(value) for value in row) for row in zip(*columns, strict=False)]


class LeaderBatch:
    """Finds a follower's samples in the leader's batch, by their inputs."""

    def __init__(self, step: Tensors) -> None:
        self.step = step
        self.rows: list[int] = step["piece/rows"].tolist() if "piece/rows" in step else []
        self.ambiguous = False  # whether a sample was taken for one of several with equal inputs
        self._claimed: list[int] = []

    def claim(self, micro_batch: MicroBatch, loosely: bool) -> torch.Tensor | None:
        """The leader's row for each of the micro-batch's, or None unless it had them all."""
        keys = [
            key
            for key, own in micro_batch.tensors.items()
            if key in self.step and own.shape[1:] == self.step[key].shape[1:]
        ]
        if not self.rows or not keys:
            return None
        own, leaders = _samples(micro_batch.tensors, keys), _samples(self.step, keys)
        for order in self._usual_orders(micro_batch.replica):
            places = order[len(self._claimed) : len(self._claimed) + len(own)]
            if order[: len(self._claimed)] == self._claimed and (
                [leaders[place] for place in places] == own or (loosely and self._is_near(micro_batch, keys, places))
            ):
                break
        else:
            unclaimed = defaultdict(list)
            for row in sorted(set(range(len(leaders))) - set(self._claimed)):
                unclaimed[leaders[row]].append(row)
            self.ambiguous |= any(len(unclaimed[sample]) > 1 for sample in own)
            if any(count > len(unclaimed[sample]) for sample, count in Counter(own).items()):
                return None
            places = [unclaimed[sample].pop(0) for sample in own]
        self._claimed += places
        return torch.tensor(places)

    def next_rows(self, count: int, replica: int) -> torch.Tensor | None:
        """For a follower that has no samples of its own."""
        places = self._usual_orders(replica)[0][len(self._claimed) :][:count] if self.rows else []
        return torch.tensor(places) if len(places) == count else None

    def _is_near(self, micro_batch: MicroBatch, keys: list[str], places: list[int]) -> bool:
        pairs = [(micro_batch.tensors[key], self.step[key][places]) for key in keys]
        return len(places) == micro_batch.rows and all(
            (own.float() - led.float()).norm() <= NEAR * own.float().norm() * own.is_floating_point()
            for own, led in pairs
        )

    def _usual_orders(self, replica: int) -> list[list[int]]:
        """The leader's rows as they are, from this replica's on; and as a sampler had them before it dealt them out."""
        replicas = self.step["piece/replica"].repeat_interleave(self.step["piece/rows"])
        first = torch.searchsorted(replicas, replicas)
        dealt = (torch.arange(len(replicas)) - first).argsort(stable=True)
        return [list(range(int((replicas < replica).sum()), len(replicas))), dealt.tolist()]
