"""diff_call on functions: right ones pass, and each kind of wrong one diverges on the input that shows it."""

import itertools
import threading

import pytest
import torch
import torch.nn.functional as F
from loops import steeper

import lockstep
from lockstep._calls import stopwatch


def normal(*shape, dtype=torch.float32, seed=0, grad=True):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).requires_grad_(grad)


def custom(forward, backward):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *arguments):
            ctx.save_for_backward(*arguments)
            return forward(*arguments)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return Kernel.apply


def judged(plain, fast, *example, **options):
    return lockstep.diff_call(plain, fast, example, **{"speed": False} | options).to_dict()


def place(result):
    """The verdict, or the cause and what was done to the example."""
    if "first" not in result:
        return result["verdict"]
    return result["cause"]["id"] + result["first"]["input"]["words"].removeprefix("example 0")


def kinds(result):
    return {each["kind"] for each in result["unjudged"]}


def rms(x, eps=1e-6):
    return (x.float() * (x.float().square().mean(-1, True) + eps).rsqrt()).to(x.dtype)


def rms_summed_in(dtype):
    def kernel(x):
        total = torch.zeros(len(x), 1, dtype=dtype)
        for block in x.split(8, 1):
            total = total + block.float().square().sum(1, True).to(dtype)
        return (x.float() * (total.float() / x.shape[1] + 1e-6).rsqrt()).to(x.dtype)

    return kernel


def spoils_one_element(x):
    result = x.sin()
    result.view(-1)[-1] = 0
    return result


def remembers(key):
    answers = {}
    return lambda x: answers.setdefault(key(x), x.sin()).clone()


def lends_its_result():
    kept = torch.empty(32, 64)
    return lambda x: torch.sin(x, out=kept)


def wrong_at_first():
    calls = itertools.count()
    return lambda x: x.sin() * (1 if next(calls) else 2)


def uses_its_argument_as_scratch(x):
    result = x.sin()
    x.zero_()
    return result


def drops_a_partial_block(gradient, x, weight):
    return gradient * weight, (gradient * x)[: len(x) // 16 * 16].sum(0)


def half_precision(*shape):
    return normal(*shape, dtype=torch.bfloat16)


DATA = normal(32, 64, grad=False)
WRONG = {
    "a sum in 16 bits": (rms, rms_summed_in(torch.bfloat16), [half_precision(8, 4096)], "forward-differs"),
    "a hidden cast": (torch.sin, lambda x: x.half().sin().float(), [DATA], "forward-differs"),
    "one element of a million": (
        torch.sin,
        spoils_one_element,
        [half_precision(1024, 1024).detach()],
        "forward-differs",
    ),
    "a scalar": (torch.mean, lambda x: 1.05 * x.mean(), [half_precision(32, 64).detach().abs()], "forward-differs"),
    "float32 for float64": (torch.sin, lambda x: x.float().sin().double(), [DATA.double()], "forward-differs"),
    "a shape": (torch.sin, lambda x: x.sin().T, [DATA], "forward-differs"),
    "no values": (torch.sin, lambda x: x.to("meta"), [DATA], "forward-differs"),
    "a first call": (torch.sin, wrong_at_first(), [DATA], "forward-differs"),
    "a scratch argument": (torch.sin, uses_its_argument_as_scratch, [DATA], "forward-differs"),
    "no work in place": (lambda x: x.mul_(2).sum(0), lambda x: (2 * x).sum(0), [DATA], "forward-differs"),
    "an index": (lambda x: x.argmax(1), lambda x: x[:, :-8].argmax(1), [DATA.bfloat16()], "forward-differs"),
    "a mask as a number": (lambda x: x.relu().log(), lambda x: x.relu().log().nan_to_num(), [DATA], "non-finite"),
    "noise": (torch.sin, lambda x: x.sin() + 1e-3 * torch.randn_like(x), [DATA], "random-stream"),
    "no graph": (torch.sin, lambda x: x.detach().sin(), [normal(32, 64)], "missing-gradient"),
    "a factor backward": (F.relu, lambda x: steeper(x.relu(), 1.01), [half_precision(32, 64)], "gradient-scale"),
    "a gradient of one": (
        torch.sum,
        custom(torch.sum, lambda _, x: torch.ones_like(x)),
        [normal(32, 64)],
        "gradient-differs",
    ),
    "a slope at a decision": (
        F.relu,
        custom(F.relu, lambda gradient, x: gradient * (x > -0.01)),
        [normal(64, 64)],
        "gradient-differs",
    ),
    "a cache by shape": (torch.sin, remembers(lambda x: x.shape), [DATA], "forward-differs with other values"),
    "a cache by address": (torch.sin, remembers(torch.Tensor.data_ptr), [DATA], "forward-differs with other values"),
    "a lent result": (torch.sin, lends_its_result(), [DATA], "stale-state with other values"),
    "strides": (
        torch.sin,
        lambda x: x.as_strided(x.shape, (x.shape[1], 1)).sin(),
        [DATA],
        "forward-differs with other strides",
    ),
    "the gradient's strides": (
        torch.neg,
        custom(torch.neg, lambda gradient, x: -gradient.as_strided(x.shape, (x.shape[1], 1))),
        [normal(32, 64)],
        "gradient-differs with other strides",
    ),
    "a partial block": (
        torch.mul,
        custom(torch.mul, drops_a_partial_block),
        [normal(64, 64), normal(64, seed=1)],
        "gradient-differs with 63 in place of 64",
    ),
    "no maximum": (lambda x: x.softmax(1), lambda x: x.exp() / x.exp().sum(1, True), [DATA], "non-finite with x 1024"),
    "an epsilon": (
        rms,
        lambda x: rms(x, 1e-5),
        [half_precision(32, 64)],
        "forward-differs with values 1024 times as small",
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kernel_diverges_on_the_input_that_shows_it(name):
    plain, fast, example, expected = WRONG[name]
    found = place(judged(plain, fast, *example))
    assert found == expected or (" with " in expected and found.startswith(expected))


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def soft_entropy(gradient, x, odds):
    return gradient[:, None] * (x.softmax(1) - odds), None


def needs_whole_blocks(x):
    assert x.is_contiguous()
    assert len(x) % 16 == 0
    return x * x.sigmoid()


HEADS = [normal(2, 2, 16, 32, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
RIGHT = {
    "a sum in float32": (rms, rms_summed_in(torch.float32), [half_precision(8, 4096)]),
    "fused attention": (attention, F.scaled_dot_product_attention, HEADS),
    "plain attention": (F.scaled_dot_product_attention, attention, HEADS),
    "a scalar that cancels": (torch.sum, lambda x: x.sum(0).sum(), [half_precision(32, 64)]),
    "float64": (F.silu, lambda x: x * x.sigmoid(), [normal(32, 64, dtype=torch.float64)]),
    "complex numbers": (torch.fft.fft, lambda x: torch.fft.ifft(x).conj() * x.shape[-1], [normal(32, 64)]),
    "a refusal": (F.silu, needs_whole_blocks, [normal(32, 64)]),
    "probabilities": (
        lambda x, odds: F.cross_entropy(x, odds, reduction="none"),
        custom(lambda x, odds: x.logsumexp(1) - (x * odds).sum(1), soft_entropy),
        [normal(32, 64, seed=1), DATA.softmax(1)],
    ),
    "indices after rounding": (
        lambda x, w: (x.float() @ w.float()).argmax(1),
        lambda x, w: (x @ w).argmax(1),
        [half_precision(512, 64).detach(), normal(64, 32, dtype=torch.bfloat16, seed=1, grad=False)],
    ),
    "a reference in NumPy": (lambda x: torch.from_numpy(x.numpy().cumsum(1)), lambda x: x.cumsum(1), [DATA]),
    "a result of something": (lambda x: x.mul_(2), lambda x: x.add_(x), [normal(32, 64) * 1]),
    "dropout from one seed": (F.dropout, lambda x: F.dropout(x * 3) / 3, [normal(32, 64)]),
    "nested arguments": (
        lambda x, by: {"sum": x[0] + by * x[1]},
        lambda x, by: {"sum": x[0].add(x[1], alpha=by)},
        [[DATA, normal(64)], 3],
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes(name):
    plain, fast, example = RIGHT[name]
    result = judged(plain, fast, *example)
    assert result["verdict"] in ("identical", "equivalent"), result
    assert result["working_resolution"] < 0.06


def test_a_reference_may_lack_float64():
    def plain(x):
        assert x.dtype != torch.float64
        return F.silu(x)

    assert "rounded" in kinds(judged(plain, lambda x: x * x.sigmoid(), DATA))
    assert place(judged(plain, lambda x: x * (1.001 * x).sigmoid(), DATA)) == "forward-differs"


def test_the_resolution_is_that_of_the_coarsest_example():
    result = lockstep.diff_call(F.silu, lambda x: x * x.sigmoid(), [(DATA,), (DATA.bfloat16(),)], False).to_dict()
    assert result["working_precision"] == "bfloat16"
    assert 0.01 < result["working_resolution"] < 0.03
    assert place(judged(F.silu, lambda x: x * x.sigmoid(), DATA.bfloat16(), max_resolution=0.005)) == "inconclusive"


def test_a_narrower_format_must_be_declared():
    weight = normal(64, 64, seed=1)
    narrow = lambda x, w: (x.bfloat16() @ w.bfloat16()).float()  # noqa: E731
    assert "precision=" in judged(torch.matmul, narrow, DATA, weight)["cause"]["advice"]
    assert judged(torch.matmul, narrow, DATA, weight, precision="bfloat16")["working_precision"] == "bfloat16"
    under_autocast = torch.autocast("cpu", torch.bfloat16)(lambda x, w: x @ w)
    assert judged(torch.matmul, under_autocast, DATA, weight)["working_precision"] == "bfloat16"


def test_what_could_hide_a_bug_is_inconclusive():
    assert place(judged(torch.sin, torch.sin_, DATA)) == "inconclusive"
    assert place(judged(torch.sin, torch.sin_, DATA, allow="arguments")) == "identical"
    assert place(judged(torch.zeros_like, torch.zeros_like, DATA)) == "inconclusive"
    assert place(judged(F.dropout, lambda x: x * (torch.randn_like(x) > 0) * 2, DATA)) == "inconclusive"


def test_a_divergence_can_be_replayed(tmp_path):
    plain, fast, example, _ = WRONG["a partial block"]
    result = lockstep.diff_call(plain, fast, tuple(example), save=tmp_path / "call.pt")
    assert result.arguments[0].shape == (63, 64)
    assert place(judged(plain, fast, *torch.load(tmp_path / "call.pt"))) == "gradient-differs"
    assert place(judged(plain, fast, *example, derive=False)) == "identical"


def test_the_users_tensors_and_generators_stay_as_they_are():
    x, weight = normal(32, 64), normal(64, seed=1)
    weight.grad = gradient = torch.ones(64)
    before, state = x.detach().clone(), torch.get_rng_state()

    def fast(x):
        result = x * weight
        x.data.add_(torch.randn(64))
        weight.data.mul_(2)
        return result

    assert judged(lambda x: x * weight, fast, x)["verdict"] == "diverged"
    assert torch.equal(x, before)
    assert x.grad is None
    assert torch.equal(weight, normal(64, seed=1))
    assert weight.grad is gradient
    assert torch.equal(torch.get_rng_state(), state)
    assert judged(lambda x: x * weight, lambda x: x * steeper(weight, 1.01), x)["first"]["tensor"] == "grad/weight"


def test_bad_arguments_and_failures_are_named():
    with pytest.raises(TypeError, match=r"such as \(x,\), and not Tensor"):
        lockstep.diff_call(torch.sin, torch.sin, DATA)
    with pytest.raises(ValueError, match="is no kind"):
        judged(torch.sin, torch.sin, DATA, allow="everything")
    result = judged(torch.sin, lambda x: x[99], DATA)
    assert result["verdict"] == "error"
    assert "the candidate failed on example 0" in result["reason"]
    assert "IndexError" in result["reason"]


@pytest.fixture
def short_race(monkeypatch):
    monkeypatch.setattr(stopwatch, "MOST", 12)


def test_both_passes_are_timed_on_values_that_never_repeat(short_race):
    seen = []

    def fast(x):
        seen.append(x.detach().clone())
        return torch.stack([x] * 8).sum(0) / 4

    speed = judged(lambda x: 2 * x, fast, normal(256, 256), speed=True, derive=False)["speed"]
    assert len({tuple(each[0].tolist()) for each in seen}) == len(seen) > 12
    assert speed["repetitions"] >= 9
    assert {"forward", "backward", "speedup_quartiles"} <= speed.keys()
    assert speed["peak_bytes"] >= 8 * 256 * 256 * 4 > speed["reference_peak_bytes"] > 0


def test_a_kernel_that_stops_working_once_it_has_passed_is_caught(short_race):
    calls = itertools.count()
    result = judged(torch.sin, lambda x: x.sin() if next(calls) < 5 else x.clone(), DATA, speed=True, derive=False)
    assert place(result) == "forward-differs with other values, in a timed call"
    assert "speed" not in result


def test_work_that_goes_on_after_the_call_is_caught():
    done = threading.Event()

    def fast(x):
        result = torch.zeros_like(x)
        threading.Thread(target=lambda: done.wait() and result.copy_(x.sin())).start()
        return result

    try:
        assert place(judged(torch.sin, fast, DATA)) == "forward-differs"
    finally:
        done.set()
