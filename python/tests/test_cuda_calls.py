"""`diff_call` on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from loops import steeper
from support import outcome
from test_calls import judged
from torch.nn.attention import SDPBackend, sdpa_kernel

CYCLES = 20_000_000  # 10 ms at 2 GHz


def normal(device, *shape, dtype=torch.float32):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def attention(q, k, v):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("kernel", ["FLASH", "EFFICIENT", "CUDNN"])
@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (1.05, "gradient")])
def test_a_fused_attention_is_judged(device, kernel, factor, expected):
    def fast(q, k, v):
        with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
            return F.scaled_dot_product_attention(steeper(q, factor), k, v, is_causal=True)

    torch.manual_seed(0)
    example = [normal(device, 2, 4, 256, 64, dtype=torch.bfloat16) for _ in range(3)]
    assert outcome(judged(attention, fast, *example)).startswith(expected)


def test_the_clock_waits_for_another_stream(device):
    stream = torch.cuda.Stream(device)

    def fast(x):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(CYCLES)
        return x + x

    speed = judged(lambda x: 2 * x, fast, normal(device, 64, 64).detach(), speed=True, derive=False)["speed"]
    assert speed["speedup"] < 0.5


def test_the_peak_is_that_of_the_device(device):
    def fast(x):
        return x.repeat(8, 1)[: len(x)] * 2

    speed = judged(lambda x: 2 * x, fast, normal(device, 256, 256), speed=True, derive=False)["speed"]
    assert speed["peak_bytes"] >= 8 * 256 * 256 * 4 > speed["reference_peak_bytes"] > 0


@pytest.mark.parametrize(("copies", "expected"), [(True, "pass"), (False, "forward-differs")])
def test_a_graph_must_read_its_new_input(device, copies, expected):
    x = normal(device, 64, 64).detach()
    static, graph = x.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = F.silu(static)

    def replay(x):
        if copies:
            static.copy_(x)
        graph.replay()
        return result

    assert outcome(judged(lambda x: x * x.sigmoid(), replay, x, derive=False, speed=True)).startswith(expected)
