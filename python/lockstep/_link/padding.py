"""Compares token ids, masks and labels of which each micro-batch is padded to a width of its own."""

import torch
from torch.nn.utils.rnn import pad_sequence

from .._measure.host import Tensors
from .micro_batches import MicroBatch

WIDTHS = "piece/widths/"


def padded_inputs(micro_batches: list[MicroBatch], led: Tensors | None) -> Tensors:
    """Those with several widths. A follower whose rows are the leader's, but for padding, records the leader's."""
    joined: Tensors = {}
    for key in micro_batches[0].tensors if micro_batches else ():
        parts = [each.tensors.get(key, torch.empty(0)) for each in micro_batches]
        if not key.startswith("input/") or any(each.dim() != 2 or each.is_floating_point() for each in parts):
            continue
        rows = [row for part in parts for row in part]
        widths = {len(row) for row in rows}
        if led is None:
            if len(widths) > 1:
                joined[key], joined[WIDTHS + key] = pad_sequence(rows, True), torch.tensor([len(row) for row in rows])
        elif key in led and led[key].dim() == 2 and len(led[key]) == len(rows):
            whole = led[key]
            theirs = led.get(WIDTHS + key, torch.full([len(rows)], whole.shape[1])).tolist()
            if len(widths | set(theirs)) == 1:
                continue
            leaders = [row[:width].tolist() for row, width in zip(whole, theirs, strict=True)]
            if (places := _places([row.tolist() for row in rows], leaders)) is not None:
                joined[key] = whole[places]
            elif len(widths) > 1 or WIDTHS + key in led:  # or else the model may just take its inputs in another form
                joined[key] = _unlike(whole, rows)
    return joined


def _unlike(led: torch.Tensor, rows: list[torch.Tensor]) -> torch.Tensor:
    """The rows in the leader's shape, if they then still differ from it."""
    fitted = pad_sequence([led[0], *(row[: led.shape[1]].to(led) for row in rows)], True)[1:]
    return ~led if torch.equal(fitted, led) else fitted


def _places(own: list[list[int]], led: list[list[int]]) -> list[int] | None:
    """The leader's row for each of the own."""
    unclaimed, places, fills = list(range(len(led))), [], set[int]()
    for row in own:
        found = ((place, fill) for place in unclaimed if (fill := _padding_between(row, led[place])) is not None)
        if (match := next((each for each in found if len(fills | each[1]) <= 1), None)) is None:
            return None
        unclaimed.remove(match[0])
        places.append(match[0])
        fills |= match[1]
    return places


def _padding_between(one: list[int], other: list[int]) -> set[int] | None:
    """The values that the longer has besides, at either end. Positions may count on through the padding."""
    short, long = sorted((one, other), key=len)
    extra = len(long) - len(short)
    if long[: len(short)] == short:
        return set() if long == list(range(len(long))) else set(long[len(short) :])
    return set(long[:extra]) if long[extra:] == short else None
