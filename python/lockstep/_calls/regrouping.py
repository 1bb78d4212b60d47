"""Brings the cuts of a side that goes token by token, or in chunks, into the calls that the other side makes."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from .._measure.host import Tensors


def regrouped(led: Tensors, own: Tensors) -> Tensors:
    """`own` are the follower's cuts, from a run by itself. Both are under PARAMETER/OPERATOR/CALL/ROLE."""
    found, mine = dict(led), _by_layer(own)
    for (layer, role), calls in _by_layer(led).items():
        wanted = mine.get((layer, role), {})
        if not wanted or len(wanted) == len(calls):
            continue
        pieces, like = [calls[each] for each in sorted(calls)], [wanted[each] for each in sorted(wanted)]
        nearest = min(_arrangements(pieces, like), key=lambda each: _distance(each, like), default=None)
        if nearest is not None:
            for call in calls:
                del found[f"{layer}/{call}/{role}"]
            found |= {f"{layer}/{call}/{role}": each for call, each in zip(sorted(wanted), nearest, strict=True)}
    return found


def _by_layer(cuts: Tensors) -> dict[tuple[str, str], dict[int, torch.Tensor]]:
    found: dict[tuple[str, str], dict[int, torch.Tensor]] = defaultdict(dict)
    for name, values in cuts.items():
        if name.count("/") >= 3:
            layer, call, role = name.rsplit("/", 2)
            found[layer, role][int(call)] = values
    return found


def _arrangements(pieces: list[torch.Tensor], like: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    if sum(map(torch.numel, pieces)) != sum(map(torch.numel, like)):
        return
    for axis in range(pieces[0].dim()):
        if len({(each.dim(), *each.shape[:axis], *each.shape[axis + 1 :]) for each in [*pieces, *like]}) == 1:
            yield [
                each.contiguous() for each in torch.cat(pieces, axis).split([each.shape[axis] for each in like], axis)
            ]
    # The tokens of all samples may be the rows of one matrix.
    if len(like) == 1 and len({each.shape for each in pieces}) == 1:
        for axis in range(pieces[0].dim()):
            yield [torch.stack(pieces, axis).reshape(like[0].shape)]
    if len(pieces) == 1 and len({each.shape for each in like}) == 1:
        shape = like[0].shape
        for axis in range(len(shape)):
            yield [each.contiguous() for each in pieces[0].reshape(*shape[:axis], -1, *shape[axis:]).unbind(axis)]


def _distance(pieces: list[torch.Tensor], like: list[torch.Tensor]) -> float:
    pairs = zip(pieces, like, strict=True)
    return sum(float((one.float() - other.float()).nan_to_num(0, 0, 0).square().sum()) for one, other in pairs)
