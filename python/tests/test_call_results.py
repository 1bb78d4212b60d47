"""diff_call on results and arguments in which an error could hide: masks, ties, caches, state and probabilities."""

import collections
import itertools
import types

import pytest
import torch
import torch.nn.functional as F
from test_calls import judged, kinds, normal, place

SEEN = torch.arange(100) % 3 > 0


class Slotted:
    __slots__ = ("keys", "unset")

    def __init__(self, keys):
        self.keys = keys


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fill", [lambda x: -1e4, lambda x: -1e9, lambda x: torch.finfo(x.dtype).min])
def test_a_masks_fill_hides_no_error(fill, dtype):
    def log_probs(factor):
        return lambda x: (x * factor).masked_fill(~SEEN, fill(x)).log_softmax(-1)

    def fused(x):
        return (x.float() * 1.3).masked_fill(~SEEN, fill(x)).log_softmax(-1).to(x.dtype)

    x = normal(8, 100, dtype=dtype, grad=False)
    assert place(judged(log_probs(1.3), log_probs(1.2), x)) == "forward-differs"
    assert place(judged(log_probs(1.3), fused, x)) in ("identical", "equivalent")


@pytest.mark.parametrize(
    ("plain", "right", "wrong"),
    [
        (
            lambda x: x.argmax(-1),
            lambda x: x.shape[-1] - 1 - x.flip(-1).argmax(-1),
            lambda x: ((x == x.amax(-1, True)) * torch.arange(x.shape[-1])).sum(-1),
        ),
        (
            lambda x: x.topk(4).indices,
            lambda x: x.sort(descending=True, stable=True).indices[:, :4],
            lambda x: (x[:, None] == x.topk(4).values[..., None]).int().argmax(-1),
        ),
        (lambda x: (x > 0.5).sum(-1), lambda x: (x >= 0.5).sum(-1), lambda x: torch.full((len(x),), -7)),
        (
            lambda x: x.argsort(stable=True),
            lambda x: x.argsort(descending=True, stable=True).flip(-1),
            torch.zeros_like,
        ),
    ],
)
def test_a_tie_excuses_only_another_choice(plain, right, wrong):
    x = normal(256, 1000, dtype=torch.bfloat16, grad=False)
    assert place(judged(plain, right, x, derive=False)) == "equivalent"
    assert place(judged(plain, lambda x: wrong(x).long(), x, derive=False)) == "forward-differs"


@pytest.mark.parametrize(
    "packed",
    [
        lambda x: x.numpy(),
        lambda x: collections.namedtuple("Result", "count")(int(x[0, 0] * 100)),
        lambda x: types.SimpleNamespace(layers=[types.SimpleNamespace(keys=x)]),
        Slotted,
    ],
)
def test_every_part_of_a_result_counts(packed):
    x = normal(8, 16, grad=False)
    assert place(judged(lambda x: (x, packed(x * 2)), lambda x: (x, packed(x + x)), x)) == "identical"
    assert place(judged(lambda x: (x, packed(x * 2)), lambda x: (x, packed(x * 3)), x)) == "forward-differs"


def test_a_cache_of_another_kind_is_listed():
    result = judged(lambda x: (x * 2, types.SimpleNamespace(keys=x + 1)), lambda x: (x * 2, None), normal(8, 16))
    assert (place(result), kinds(result)) == ("identical", {"tensors"})


def test_tensors_that_a_side_updates_are_results():
    def writing(cache, slot):
        return lambda x: (cache[slot].copy_(x[0]), x * 2)[1]

    def other(slot):
        store = torch.zeros(8, 16)
        return lambda x: (store[slot].copy_(x[0]), x * 2)[1]

    x, weight = normal(4, 16, grad=False), normal(16, 16, grad=False)
    for candidate in (lambda slot: writing(torch.zeros(8, 16), slot), other):
        assert place(judged(writing(torch.zeros(8, 16), 3), candidate(3), x)) == "identical"
        assert place(judged(writing(torch.zeros(8, 16), 3), candidate(4), x)) == "forward-differs"
    assert kinds(judged(other(3), lambda x: x * 2, x)) == {"tensors"}
    assert place(judged(lambda x: x @ weight, lambda x: x @ weight.mul_(0.5), x)) == "forward-differs"
    assert torch.equal(weight, normal(16, 16))


@pytest.mark.parametrize("normalised", [torch.softmax, torch.log_softmax, lambda x, axis: F.normalize(x, dim=axis)])
def test_probabilities_get_other_values_too(normalised):
    def plain(p):
        return p.pow(3).mean()

    kept, x = {}, normalised(normal(16, 64, grad=False), -1)
    result = judged(plain, lambda p: kept.setdefault(p.shape, plain(p)).clone(), x)
    assert place(result) == "forward-differs with other values, in a second call"


def test_an_argument_that_keeps_its_values_is_named():
    result = judged(
        lambda x, places: x * places[:, None], lambda x, at: at[:, None] * x, normal(7, 16), torch.arange(7)
    )
    assert [each["what"] for each in result["unjudged"]] == ["other values of places"]


@pytest.mark.parametrize("scale", [0.37, 0.003, [0.003]])
def test_a_lone_number_in_a_tensor_gets_other_values(scale):
    kept, x = {}, normal(8, 16, grad=False)
    cached = judged(torch.mul, lambda x, by: x * kept.setdefault(0, by.item()), x, torch.tensor(scale))
    assert place(cached) == "forward-differs with other values, in a second call"
    assert place(judged(torch.mul, lambda x, by: x * by.item(), x, torch.tensor(scale))) == "identical"


def test_a_whole_number_in_a_tensor_is_named():
    whole = judged(lambda x, by: x * by, lambda x, by: by * x, torch.tensor(0.3), torch.tensor(2))
    assert [each["what"] for each in whole["unjudged"]] == ["other values of by"]


@pytest.mark.parametrize("length", [8, torch.tensor(8), torch.tensor([3, 1, 7, 0, 2, 5, 1, 4])])
def test_a_size_that_is_not_derived_is_named(length):
    result = judged(lambda x, _: x.sin(), lambda x, _: x.sin(), normal(8, 16), length)
    assert "example 0 with another size along axis 0" in [each["what"] for each in result["unjudged"]]


def test_an_error_of_the_first_call_is_no_flip():
    calls = itertools.count()

    def tuned(x):
        values = x.sort().values
        values[5, 3] += 2 * (next(calls) == 0)
        return values

    assert place(judged(lambda x: x.sort().values, tuned, normal(256, 256, grad=False))) == "forward-differs"


def test_a_generator_gives_both_sides_the_same_numbers():
    def noisy(x, generator):
        return x + torch.rand(x.shape, generator=generator, dtype=torch.float32)

    generator = torch.Generator().manual_seed(0)
    assert place(judged(noisy, noisy, normal(8, 16), generator)) == "identical"
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(0).get_state())


def test_unusual_arguments_are_taken():
    assert (
        place(judged(lambda n: n.long() * 2, lambda n: 2 * n.long(), torch.arange(8).to(torch.uint32))) == "identical"
    )
    ragged = torch.nested.nested_tensor([normal(3, 4, grad=False), normal(5, 4, grad=False)], layout=torch.jagged)
    assert place(judged(lambda x: x.values() * 2, lambda x: x.values() * 3, ragged)) == "forward-differs"
