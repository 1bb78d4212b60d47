"""The sums that the judge's rules ask for, made where the tensors are. harness/core/trace/held.hpp is the other end.

Each has its twin among the core's own loops, to which a test holds it. The tensors have one shape, and may be
stand-ins. Each first takes all elements for finite, and looks at them one by one only if its sums are not.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .held import piece_of, spans

Pieces = list[Tensor]


def _pieces(tensors: Sequence[Tensor], device: torch.device, multiple: int = 1) -> Iterator[tuple[int, Pieces]]:
    """A tensor that comes twice is read once, and gives the very same piece."""
    distinct = {id(each): each for each in tensors}
    for begin, count in spans(tensors[0].numel(), device, multiple):
        pieces = {identity: piece_of(each, begin, count, device) for identity, each in distinct.items()}
        yield begin, [pieces[id(each)] for each in tensors]


def _summed(sums: Callable[[bool], Iterator[Tensor]]) -> Tensor:
    """`sums` gives those of each piece, and is told whether to take care."""
    total = torch.stack(list(sums(False))).sum(0)
    return total if total.isfinite().all() else torch.stack(list(sums(True))).sum(0)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float64)


def _numbers(*numbers: Tensor | float) -> Tensor:
    like = next(each for each in numbers if isinstance(each, Tensor))
    return torch.stack(
        [_wide(each) if isinstance(each, Tensor) else _wide(like.new_zeros(())) + each for each in numbers]
    )


def _gap_of(r: Tensor, c: Tensor, origin: Tensor | None, careful: bool) -> Tensor:
    same = r is c
    r = _wide(r)
    c = r if same else _wide(c)
    o = None if origin is None else _wide(origin)
    counts: list[Tensor | float] = [len(r), 0, 0, 0]
    if careful:
        both, nan = r.isfinite() & c.isfinite(), r.isnan() & c.isnan()
        apart = ~both & ~nan & (r != c)
        counts = [both.sum(), (apart & ~r.isfinite()).sum(), (apart & ~c.isfinite()).sum(), nan.sum()]
        r, c, o = r.where(both, 0), c.where(both, 0), None if o is None else o.where(both & o.isfinite(), 0)
    d = None if same else c - r
    if o is not None:
        r, c = r - o, c if same else c - o
    rr, oo = r @ r, 0 if o is None else o @ o
    return _numbers(rr, *((rr, 0, 0) if d is None else (c @ c, d @ d, d @ r)), oo, *counts)


def gap(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Of a reference and a candidate, and perhaps their origin: as in judge/gap.cpp."""
    return _summed(
        lambda careful: (
            _gap_of(r, c, origin[0] if origin else None, careful) for _, (r, c, *origin) in _pieces(tensors, device)
        )
    )


def same_bits(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    def bits(piece: Tensor) -> Tensor:
        wide = piece.to(torch.promote_types(piece.dtype, torch.float32))
        return wide.view(torch.int64 if wide.element_size() == 8 else torch.int32)

    return torch.tensor([all(torch.equal(*map(bits, pieces)) for _, pieces in _pieces(tensors, device))], device="cpu")


def _sums_of_increments(origin: Tensor, r: Tensor, c: Tensor, counted: Tensor | None) -> Tensor:
    if counted is not None:
        origin, r, c = (_wide(each).where(counted, 0) for each in (origin, r, c))
    d = c - r
    return _numbers(r @ r, c @ c, d @ d, d @ r, origin @ origin, len(r) if counted is None else counted.sum(), 0, 0, 0)


def increments(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Of the reference and the candidate before, and of both after: as in rules/step_statistics.cpp."""

    def sums(careful: bool) -> Iterator[Tensor]:
        for _, pieces in _pieces(tensors, device):
            r0, c0, r1, c1 = map(_wide, pieces)
            r, c = r1 - r0, c1 - c0
            yield _sums_of_increments(r0, r, c, (c - r).square().isfinite() if careful else None)

    return _summed(sums)


def movement(
    tensors: Sequence[Tensor],
    device: torch.device,
    wide: bool,
    of_increment: float,
    of_value: float,
    feed_margin: float,
    gradient: int,
) -> Tensor:
    """Pairs of a reference and a candidate: a parameter before and after its update, and all that feeds that, of which
    the pair at `gradient` is its gradient. As in rules/step_statistics.cpp."""
    dtype = torch.float64 if wide else torch.float32

    def apart(r: Tensor, c: Tensor) -> Tensor:
        r, c = r.to(dtype), c.to(dtype)
        return (c - r).abs_().div_((r.abs() + c.abs()).div_(2).add_(torch.finfo(dtype).tiny))

    def sums(careful: bool) -> Iterator[Tensor]:
        for _, pieces in _pieces(tensors, device):
            pairs = list(zip(pieces[::2], pieces[1::2], strict=True))
            r0, c0, r1, c1 = (each.to(dtype) for each in pieces[:4])
            r, c = r1 - r0, c1 - c0
            counted = (_wide(c) - _wide(r)).square().isfinite() if careful else None
            whole = _sums_of_increments(r0, r, c, counted)
            error, least = (c - r).abs_(), r0.abs().mul_(of_value)
            if pieces[0] is not pieces[1]:
                least += (c0 - r0).abs_()
            suspects = (error > least).nonzero()[:, 0]  # only these need the feeds to explain them
            r0, r, c, error, least = (each[suspects] for each in (r0, r, c, error, least))
            share = torch.full_like(r, of_increment)
            for one, other in pairs[2:]:
                share += feed_margin * apart(one[suspects], other[suspects])
            exceeds = error > least + share * (r.abs() + c.abs()) / 2
            excess = _sums_of_increments(r0, r, c, exceeds if counted is None else exceeds & counted[suspects])
            spread = whole.new_zeros(1)
            if gradient and pairs[gradient][0] is not pairs[gradient][1]:
                shares = apart(*pairs[gradient])
                shares = shares.nan_to_num_(0, 0, 0) if careful else shares
                spread += shares @ shares
            yield torch.cat([whole, excess, spread, *(_gap_of(*pair, None, careful) for pair in pairs[1:])])

    return _summed(sums)


def _errors(pieces: Pieces, factors: Sequence[float], careful: bool, by_rows: bool) -> Tensor:
    def product(one: Tensor, other: Tensor) -> Tensor:
        return (one * other).sum(1) if by_rows else one.reshape(-1) @ other.reshape(-1)

    t, o, c = (
        _wide(each) if factor == 1 else _wide(each) * factor for each, factor in zip(pieces, factors, strict=True)
    )
    t, o, c = t.contiguous(), o - t, c - t
    rows, columns = t.shape
    counts = t.new_full((rows,), columns) if by_rows else t.new_full((), rows * columns)
    beyond: Tensor | float = 0
    if careful:
        counted = o.isfinite()
        lost = counted & ~c.isfinite()
        t, o, c = t.where(counted, 0), o.where(counted, 0), c.where(counted & ~lost, 0)
        counts = _wide(counted.sum(1) if by_rows else counted.sum())
        beyond = torch.zeros_like(counts).masked_fill_(lost.any(1) if by_rows else lost.any(), torch.inf)
    a = c - o
    sums = product(t, t), product(o, o), product(c, c) + beyond, product(o, t), product(c, t)
    return torch.stack([*sums, counts, product(a, a) + beyond], -1)


def _part(whole: int, place: int, of: int, offset: int = 0) -> slice:
    return slice(max(0, whole * place // of - offset), max(0, whole * (place + 1) // of - offset))


def _block(pieces: Pieces, begin: int, size: int, length: int, place: int, of: int, of_rows: bool) -> Pieces:
    """What these pieces, of whole rows, have of a block."""
    index = _part(size // length, place, of, begin // length) if of_rows else (slice(None), _part(length, place, of))
    return [each.view(-1, length)[index] for each in pieces]


def layer_blocks(
    tensors: Sequence[Tensor], device: torch.device, factors: list[float], length: int, of: int, of_rows: bool
) -> Tensor:
    """Of the truth, the reference and the candidate, for each of so many blocks: as in judge/layer_error.cpp."""
    size = tensors[0].numel()

    def sums(careful: bool) -> Iterator[Tensor]:
        for begin, pieces in _pieces(tensors, device, length):
            blocks = (_block(pieces, begin, size, length, place, of, of_rows) for place in range(of))
            yield torch.stack([_errors(each, factors, careful, by_rows=False) for each in blocks])

    return _summed(sums)


def layer_rows(
    tensors: Sequence[Tensor],
    device: torch.device,
    factors: list[float],
    length: int,
    of: int,
    of_rows: bool,
    place: int,
) -> Tensor:
    """The same for each row of one block."""
    size = tensors[0].numel()
    blocks = (_block(each, begin, size, length, place, of, of_rows) for begin, each in _pieces(tensors, device, length))
    return torch.cat([_errors(each, factors, careful=True, by_rows=True) for each in blocks])


def worst_element(tensors: Sequence[Tensor], device: torch.device, factors: list[float]) -> Tensor:
    """Of the truth and the candidate: the largest distance, its place, and the two values there."""
    found = []
    for begin, pieces in _pieces(tensors, device):
        t, c = (_wide(each) * factor for each, factor in zip(pieces, factors, strict=True))
        distances = (c - t).abs_().where(c.isfinite(), torch.inf).where(t.isfinite(), -1)
        place = distances.argmax().view(1)
        found.append(torch.cat([distances[place], _wide(place + begin), t[place], c[place]]))
    worst = torch.stack(found)
    return worst[worst[:, 0].argmax()]


def rounded_update(tensors: Sequence[Tensor], device: torch.device, eps: float, least_exponent: int) -> Tensor:
    """Of the truth, the reference, the candidate, and perhaps their origin: as in rules/rounded_updates.cpp."""
    found = []
    for _, pieces in _pieces(tensors, device):
        t, own, candidate, *before = map(_wide, pieces)
        origin = before[0] if before else torch.zeros_like(t)
        o, c, step = own - t, candidate - t, t - origin
        counted = (o + c + step).isfinite()
        size = torch.maximum(t.abs(), origin.abs()).clamp_(min=2.0**least_exponent)
        spacing = eps * size / (2 * size.frexp().mantissa)
        o, c, step, spacing = (each.where(counted, 0) for each in (o, c, step, spacing))
        scatter = (spacing * torch.minimum(step.abs(), spacing / 4)) @ step.square()
        moved = (counted & (candidate != origin)).sum()
        found.append(
            _numbers(step @ step, o @ o, c @ c, o @ step, c @ step, counted.sum(), spacing @ spacing, scatter, moved)
        )
    return torch.stack(found).sum(0)


REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    each.__name__: each
    for each in (gap, same_bits, increments, movement, layer_blocks, layer_rows, worst_element, rounded_update)
}
