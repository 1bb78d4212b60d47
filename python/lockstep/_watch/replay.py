"""Finds the leader's random numbers for each of a follower's draws, however the two split their batches."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch

from .._link.micro_batches import Draw, MicroBatch
from .._measure.digests import digest
from .._measure.host import Tensors

SHARED = "draw/shared"
OTHER = "draw/other"
CHOICE = "multinomial-given"  # the last axis has what was chosen, and the logarithm of its probability
ODDS_APART_IN_FLOAT64 = 1e-3  # as a share of their spread
SAME_STREAM_BITS = 16
LEAST_SPREAD = 0.2
MOST_DROPPED = 0.05
OTHER_CONDITION = 0.1  # further apart than this, the tensors that decide a distribution are not the same one rounded


@dataclass(eq=False)
class _Entry:
    draw: Draw
    piece: int  # the leader's micro-batch, or -1 outside the model
    used: int = 0  # elements, by followers that take it in parts
    taker: object = None  # the last one, which never comes back to it

    @property
    def left(self) -> int:
        return self.draw.values.numel() - self.used


def _entries(step: Tensors) -> list[_Entry]:
    numbered = {}
    for key, values in step.items():
        if key.startswith("drawn/"):
            number, piece, draw = Draw.from_key(key, values)
            numbered[number, 0] = _Entry(draw, piece)
        elif key.startswith("mask/"):  # of version 1
            piece, number = map(int, key.removeprefix("mask/").split("."))
            numbered[piece, number] = _Entry(Draw("bernoulli", (), values, 0, piece), piece)
    return [numbered[place] for place in sorted(numbered)]


def _axis_between(own: torch.Size, other: torch.Size) -> int | None:
    """The one along which a draw is a part of the other. A stack of members has one more, in front."""
    if len(own) != len(other):
        short, long = sorted((own, other), key=len)
        return (
            0
            if len(long) == len(short) + 1 and (long[1:] == short or (len(short) > 2 and long[2:] == short[1:]))
            else None
        )
    apart = [axis for axis in range(len(own)) if own[axis] != other[axis]]
    return None if len(apart) > 1 or (apart and 0 < apart[0] == len(own) - 1) else [*apart, 0][0]


class Replay:
    """One step of the leader's."""

    def __init__(self, step: Tensors, in_float64: bool = False) -> None:
        """In any other run, and before the first pass, a loop may sample in fewer bits than it trains in."""
        self._odds_apart = ODDS_APART_IN_FLOAT64 if in_float64 else OTHER_CONDITION
        self._odds: list[torch.Tensor] = []  # of the leader's choices: their logarithm on each side
        self.remarks: set[str] = set()
        self._earlier: list[_Entry] = []  # the whole numbers of the step before
        self._rows: list[int] = step["piece/rows"].tolist() if "piece/rows" in step else []
        self._dealt = "piece/dealt" in step
        self._kinds: dict[str, list[_Entry]] = defaultdict(list)
        self._equal: dict[tuple[str, torch.Size, int], list[_Entry]] = defaultdict(list)
        for entry in _entries(step):
            self._kinds[entry.draw.kind].append(entry)
            self._equal[entry.draw.kind, entry.draw.values.shape, digest(entry.draw.values)].append(entry)

    def come_after(self, earlier: "Replay") -> None:
        self._earlier = earlier._kinds["random"]

    def give(
        self, own: Draw, micro_batch: MicroBatch | None, places: torch.Tensor | None, served: dict[int, int]
    ) -> torch.Tensor | None:
        """`served` remembers, over all steps, which of the follower's numbers gave way to which of the leader's."""
        found = self._by_sample(own, micro_batch, places) if places is not None else None
        found = found or self._same_numbers(own) or self._in_order(own, served)
        if found is None:
            return None
        values, law = found
        if micro_batch is None and own.kind == "random" and self._is_in_the_stream(own):
            return own.values
        if own.kind == CHOICE:
            return values
        if own.kind.endswith("-given"):
            apart = (values[..., 1:] - own.values[..., 1:]).norm() > OTHER_CONDITION * own.values[..., 1:].norm()
            self.remarks |= {OTHER} if apart else set()
            values = values[..., 0]
        if not law or (
            len(law) == len(own.law)
            and all(math.isclose(*pair, rel_tol=1e-6) for pair in zip(law, own.law, strict=True))
        ):
            return values
        if own.kind == "normal" and law[1] > 0:
            return (values - law[0]) / law[1] * own.law[1] + own.law[0]
        if own.kind == "uniform" and law[1] > law[0]:
            return (values - law[0]) / (law[1] - law[0]) * (own.law[1] - own.law[0]) + own.law[0]
        self.remarks.add(OTHER)
        return None

    def has_in_another_form(self, own: Draw) -> bool:
        """Such as the uniform numbers of a dropout that is written by hand."""
        others = (entry for kind, entries in self._kinds.items() if kind != own.kind for entry in entries)
        return any(
            each.piece >= 0 and not each.used and each.draw.values.shape[1:] == own.values.shape[1:] for each in others
        )

    def weigh(self, led: torch.Tensor, own: torch.Tensor) -> None:
        self._odds.append(torch.stack([led.flatten(), own.flatten()]))

    def all_remarks(self) -> set[str]:
        """A single choice says little of the probabilities, so those of the step are judged together."""
        if not self._odds:
            return self.remarks
        led, own = torch.cat(self._odds, 1)
        # A filter such as top-p may drop, on one side only, what lies at its edge.
        both = own.isfinite()
        gap, spread = (led - own)[both].square().mean().sqrt(), led.std(correction=0) + LEAST_SPREAD
        alike = both.double().mean() >= 1 - MOST_DROPPED - 1 / len(own) and not gap > self._odds_apart * spread
        return self.remarks if alike else self.remarks | {OTHER}

    def _by_sample(
        self, own: Draw, micro_batch: MicroBatch | None, places: torch.Tensor
    ) -> tuple[torch.Tensor, tuple[float, ...]] | None:
        """The axis that runs over the samples is the one whose length follows the rows of each micro-batch."""
        shape = own.values.shape
        pieces = torch.repeat_interleave(torch.tensor(self._rows))
        wanted = pieces[places].unique().tolist()
        waiting = [each for each in self._kinds[own.kind] if each.piece in wanted and each.taker is not micro_batch]
        for axis, length in enumerate(shape):
            each, rest = divmod(length, len(places))
            shapes = {piece: (*shape[:axis], each * self._rows[piece], *shape[axis + 1 :]) for piece in wanted}
            parts = [
                next((one for one in waiting if one.piece == piece and _fits(one.draw, shapes[piece], axis)), None)
                for piece in wanted
            ]
            found = [part for part in parts if part is not None]
            if rest == 0 and len(found) == len(parts):
                for part in found:
                    part.taker, part.used = micro_batch, part.draw.values.numel()
                joined = torch.cat([_shaped(part.draw, shapes[part.piece]) for part in found], axis)
                rows = torch.isin(pieces, torch.tensor(wanted)).cumsum(0)[places] - 1
                return joined.unflatten(axis, (-1, each)).index_select(axis, rows).flatten(axis, axis + 1), found[
                    0
                ].draw.law
        return None

    def _is_in_the_stream(self, own: Draw) -> bool:
        """A loop that fetches its next micro-batch ahead draws the leader's numbers, but some in another step."""
        led = [
            each.draw
            for each in [*self._earlier, *self._kinds[own.kind]]
            if each.piece < 0 and each.draw.law == own.law
        ]
        if len(own.law) == 0 or any(each.rank != own.rank for each in led) or own.rank > 0 or not led:
            return False
        stream, numbers = torch.cat([each.values.flatten() for each in led]), own.values.flatten()
        bits = math.log2(max(1, own.law[-1] - (own.law[0] if len(own.law) > 1 else 0)))
        for place in (stream == numbers[:1]).nonzero().flatten().tolist() if len(numbers) else ():
            shared = stream[place : place + len(numbers)]
            if len(shared) * bits >= SAME_STREAM_BITS and torch.equal(shared, numbers[: len(shared)]):
                return True
        return False

    def _same_numbers(self, own: Draw) -> tuple[torch.Tensor, tuple[float, ...]] | None:
        """Ranks with one seed have each made this draw."""
        twins = [each for each in self._equal[own.kind, own.values.shape, digest(own.values)] if not each.used]
        if not twins or not own.is_unique():
            return None
        for entry in {each.draw.rank: each for each in reversed(twins)}.values():
            entry.used = entry.draw.values.numel()
        return twins[0].draw.values, twins[0].draw.law

    def _in_order(self, own: Draw, served: dict[int, int]) -> tuple[torch.Tensor, tuple[float, ...]] | None:
        """The next one that fits: whole, in part, or joined with those of the next calls and ranks."""
        shape, needed = own.values.shape, own.values.numel()
        fitting = [each for each in self._kinds[own.kind] if _axis_between(shape, each.draw.values.shape) is not None]
        if own.kind == "random":  # one without bounds is a seed
            fitting = [each for each in fitting if bool(each.draw.law) == bool(own.law)]
        if own.kind == "randperm":
            fitting = [each for each in fitting if each.draw.values.shape == shape]
        fitting = sorted(
            (each for each in fitting if each.taker != own.group), key=lambda each: each.draw.rank < own.rank
        )
        waiting = [each for each in fitting if each.left]
        if not waiting:
            # The leader's members or samples have shared a draw. If it was no dropout, it may have been another's.
            again = next((each for each in fitting if each.draw.values.shape == shape), None)
            if again is None or own.kind != "bernoulli":
                return None
            again.used, waiting = 0, [again]
        first = waiting[0]
        axis = _axis_between(shape, first.draw.values.shape) or 0
        peers = [
            each
            for each in waiting
            if _axis_between(shape, each.draw.values.shape) == axis and (each.piece < 0) == (first.piece < 0)
        ]
        chosen: list[_Entry] = []
        for entry in peers:
            if sum(each.left for each in chosen) < needed and all(
                (entry.draw.rank, entry.draw.group) != (each.draw.rank, each.draw.group) for each in chosen
            ):
                chosen.append(entry)
        total = sum(each.left for each in chosen)
        if total < needed or (len(chosen) > 1 and total != needed):
            return None
        ours = own.values.movedim(axis, 0) if shape else own.values
        parts, offset = [], 0
        for entry in chosen:
            count = min(entry.left, needed)
            theirs = entry.draw.values.movedim(axis, 0) if entry.draw.values.dim() else entry.draw.values
            parts.append(theirs.flatten()[entry.used : entry.used + count])
            entry.used, entry.taker = entry.used + count, own.group
            mine = digest(ours.flatten()[offset : offset + count])
            if entry.draw.is_unique(count) and served.setdefault(digest(parts[-1]), mine) != mine:
                self.remarks.add(SHARED)
            offset += count
        joined = torch.cat(parts).view(ours.shape)
        ranks = len({each.draw.rank for each in chosen})
        if self._dealt and ranks > 1 and len(joined) % ranks == 0:
            joined = joined.unflatten(0, (ranks, -1)).transpose(0, 1).flatten(0, 1)
        return joined.movedim(0, axis) if shape else joined, first.draw.law


def _fits(draw: Draw, shape: tuple[int, ...], axis: int) -> bool:
    """Attention may hold its heads beside or within the samples. Version 1 stored a channel's mask for each pixel."""
    own = tuple(draw.values.shape)
    if not draw.law and draw.kind == "bernoulli":
        own = tuple(
            min(one, other) if other == 1 else one for one, other in zip(own[-len(shape) :], shape, strict=False)
        )
    return own == shape or (
        axis == 0 and len(own) != len(shape) and math.prod(own) == math.prod(shape) and own[-1:] == shape[-1:]
    )


def _shaped(draw: Draw, shape: tuple[int, ...]) -> torch.Tensor:
    same = draw.values.numel() == math.prod(shape)
    return draw.values.reshape(shape) if same else draw.values[tuple(slice(length) for length in shape)]
