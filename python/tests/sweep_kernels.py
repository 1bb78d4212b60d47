"""Judges correct kernels of PyTorch and of Liger against plain formulas: sweep_kernels.py [GLOB...].

None may diverge, and 95% must pass. With its results or its gradients 5% too large, each must diverge. Without a
GPU, Triton interprets Liger's, and float16 stands in for bfloat16, which NumPy lacks.
"""

import math
import os
import sys
from collections import Counter
from fnmatch import fnmatch

import pytest
import torch
import torch.nn.functional as F
from interpreter import complete_the_interpreter
from loops import steeper

import lockstep

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
X, W, IMAGE, HEADS = (2, 8, 96), (96,), (2, 8, 6, 6), (2, 2, 16, 32)


def labels(_):
    return torch.randint(96, (16,))


def odds(dtype):
    return torch.randn(16, 96).softmax(-1).to(dtype)


def log_odds(dtype):
    return torch.randn(16, 96).log_softmax(-1).to(dtype).requires_grad_()


def target(dtype):
    return torch.rand(X).to(dtype)


def standard(x, dims, eps=1e-5):
    wide = x.float()
    return ((wide - wide.mean(dims, True)) * (wide.var(dims, correction=0, keepdim=True) + eps).rsqrt()).to(x.dtype)


def unit(x, eps=1e-6):
    return (x.float() * (x.float().square().mean(-1, True) + eps).rsqrt()).to(x.dtype)


def softmax(x):
    powers = (x.float() - x.detach().float().amax(-1, True)).exp()
    return (powers / powers.sum(-1, True)).to(x.dtype)


def attention(q, k, v, causal=False):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1) & causal
    return scores.masked_fill(later, -math.inf).softmax(-1) @ v


def entropy(x, y, smoothing=0.0):
    logs = x.float().log_softmax(-1)
    return -((1 - smoothing) * logs.gather(1, y[:, None]).mean() + smoothing * logs.mean())


def gelu_tanh(x):
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


def grouped(x, w, b):
    return standard(x.unflatten(1, (2, -1)), (2, 3, 4)).flatten(1, 2) * w[:, None, None] + b[:, None, None]


def convolution(x, w):
    return (w.flatten(1) @ F.unfold(x, 3, padding=1)).unflatten(2, x.shape[2:])


def lstm_cell(x, h, c, w, u):
    i, f, g, o = (x @ w.T + h @ u.T).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def sparsemax(x):
    ordered = x.float().sort(-1, descending=True).values
    levels = (ordered.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1, device=x.device)
    return (x.float() - levels.gather(-1, (ordered > levels).sum(-1, True) - 1)).relu().to(x.dtype)


def jensen_shannon(p, q):
    p, q = p.float(), q.float()
    middle = ((p.exp() + q.exp()) / 2).log()
    return (p.exp() * (p - middle) + q.exp() * (q - middle)).sum() / 2 / len(p)


def liger(name, *more, **named):
    def call(*arguments):
        import liger_kernel.transformers.functional as kernels

        return getattr(kernels, f"liger_{name}")(*arguments, *more, **named)

    return call


LINEAR, SDPA = ((16, 96), (64, 96), (64,)), F.scaled_dot_product_attention
KERNELS = {
    "layer_norm": (lambda x, w, b: standard(x, -1) * w + b, lambda x, w, b: F.layer_norm(x, W, w, b), X, W, W),
    "rms_norm": (lambda x, w: unit(x) * w, lambda x, w: F.rms_norm(x, W, w, 1e-6), X, W),
    "group_norm": (grouped, lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (8,), (8,)),
    "batch_norm": (lambda x: standard(x, (0, 2, 3)), lambda x: F.batch_norm(x, None, None, training=True), IMAGE),
    "instance_norm": (lambda x: standard(x, (2, 3)), F.instance_norm, IMAGE),
    "weight_norm": (lambda v, g: v * g / v.norm(dim=1, keepdim=True), torch._weight_norm, (16, 96), (16, 1)),
    "softmax": (softmax, lambda x: x.softmax(-1), X),
    "log_softmax": (lambda x: x - x.logsumexp(-1, True), lambda x: x.log_softmax(-1), X),
    "logcumsumexp": (lambda x: x.float().exp().cumsum(-1).log().to(x.dtype), lambda x: x.logcumsumexp(-1), X),
    "attention": (attention, SDPA, HEADS, HEADS, HEADS),
    "causal_attention": (lambda *x: attention(*x, True), lambda *x: SDPA(*x, is_causal=True), HEADS, HEADS, HEADS),
    "grouped_attention": (attention, lambda *x: SDPA(*x, enable_gqa=True), (2, 4, 16, 32), HEADS, HEADS),
    "gelu": (lambda x: 0.5 * x * (1 + (x / math.sqrt(2)).erf()), F.gelu, X),
    "gelu_tanh": (gelu_tanh, lambda x: F.gelu(x, approximate="tanh"), X),
    "silu": (lambda x: x * x.sigmoid(), F.silu, X),
    "mish": (lambda x: x * x.exp().log1p().tanh(), F.mish, X),
    "softplus": (lambda x: x.exp().log1p(), F.softplus, X),
    "logsigmoid": (lambda x: x.sigmoid().log(), F.logsigmoid, X),
    "hardswish": (lambda x: x * (x.float() + 3).clamp(0, 6).to(x.dtype) / 6, F.hardswish, X),
    "glu": (lambda x: x[..., :48] * x[..., 48:].sigmoid(), F.glu, X),
    "prelu": (lambda x, w: x.where(x > 0, x * w[:, None]), F.prelu, X, (8,)),
    "lerp": (lambda a, b, w: a + w * (b - a), torch.lerp, X, X, W),
    "addcmul": (lambda a, b, c: a + b * c, torch.addcmul, X, X, W),
    "linear": (lambda x, w, b: x @ w.T + b, F.linear, *LINEAR),
    "baddbmm": (lambda c, a, b: c + a @ b, torch.baddbmm, (4, 8, 12), (4, 8, 32), (4, 32, 12)),
    "bilinear": (lambda a, b, w: torch.einsum("ni,oij,nj->no", a, w, b), F.bilinear, (16, 8), (16, 12), (6, 8, 12)),
    "conv2d": (convolution, lambda x, w: F.conv2d(x, w, padding=1), IMAGE, (12, 8, 3, 3)),
    "avg_pool": (lambda x: x.unfold(2, 2, 2).unfold(3, 2, 2).mean((4, 5)), lambda x: F.avg_pool2d(x, 2), IMAGE),
    "embedding_bag": (
        lambda w, y: w[y.view(4, 4)].mean(1),
        lambda w, y: F.embedding_bag(y.view(4, 4), w),
        (96, 32),
        labels,
    ),
    "lstm_cell": (lstm_cell, lambda x, h, c, w, u: torch.lstm_cell(x, (h, c), w, u), *[(6, 8)] * 3, *[(32, 8)] * 2),
    "cross_entropy": (entropy, F.cross_entropy, (16, 96), labels),
    "smoothed_entropy": (
        lambda *x: entropy(*x, 0.1),
        lambda *x: F.cross_entropy(*x, label_smoothing=0.1),
        (16, 96),
        labels,
    ),
    "binary_entropy": (lambda x, y: (F.softplus(x) - x * y).mean(), F.binary_cross_entropy_with_logits, X, target),
    "mse": (lambda a, b: (a - b).square().mean(), F.mse_loss, X, X),
    "cosine": (lambda a, b: (F.normalize(a, dim=1) * F.normalize(b, dim=1)).sum(1), F.cosine_similarity, X, X),
    "liger_rms_norm": (lambda x, w: unit(x) * w, liger("rms_norm", 1e-6), X, W),
    "liger_gemma_norm": (lambda x, w: unit(x) * (1 + w), liger("rms_norm", 1e-6, 1.0, "gemma"), X, W),
    "liger_add_norm": (lambda x, r, w: (unit(x + r) * w, x + r), liger("fused_add_rms_norm", 1e-6), X, X, W),
    "liger_layer_norm": (lambda x, w, b: F.layer_norm(x, W, w, b), liger("layer_norm", 1e-5), X, W, W),
    "liger_swiglu": (lambda a, b: F.silu(a) * b, liger("swiglu"), X, X),
    "liger_relu_squared": (lambda x: x.relu().square(), liger("relu_squared"), X),
    "liger_softmax": (softmax, liger("softmax"), X),
    "liger_sparsemax": (sparsemax, liger("sparsemax"), X),
    # Liger 0.8.7 returns the logits in place of their gradient unless their last axis is contiguous.
    "liger_cross_entropy": (entropy, lambda x, y: liger("cross_entropy")(x.contiguous(), y), (16, 96), labels),
    "liger_fused_head": (
        lambda x, w, y: entropy(x @ w.T, y),
        liger("fused_linear_cross_entropy"),
        (16, 32),
        (96, 32),
        labels,
    ),
    "liger_kl_div": (
        lambda p, q: F.kl_div(p.float(), q.float(), reduction="batchmean"),
        liger("kl_div", reduction="batchmean"),
        log_odds,
        odds,
    ),
    "liger_jsd": (jensen_shannon, liger("jsd"), log_odds, lambda dtype: log_odds(dtype).detach()),
}


def example_of(makers, dtype):
    torch.manual_seed(0)
    made = (each(dtype) if callable(each) else torch.randn(each).to(dtype).requires_grad_() for each in makers)
    return tuple(each.detach().to(DEVICE).requires_grad_(each.requires_grad) for each in made)


def with_an_error(kernel, backward):
    def call(*arguments):
        results = kernel(*arguments)
        results = results if isinstance(results, tuple) else [results]
        return [steeper(each, 1.05) if backward else steeper(each * 1.05, 1 / 1.05) for each in results]

    return call


if __name__ == "__main__":
    torch.set_num_threads(1)
    if DEVICE == "cpu":
        complete_the_interpreter(pytest.MonkeyPatch())
    verdicts, planted = Counter(), Counter()
    for name, (plain, fast, *makers) in KERNELS.items():
        narrow = torch.float16 if name.startswith("liger") and DEVICE == "cpu" else torch.bfloat16
        for dtype in (torch.float32, narrow) if any(fnmatch(name, glob) for glob in sys.argv[1:] or "*") else ():
            example = example_of(makers, dtype)
            result = lockstep.diff_call(plain, fast, example, speed=False, name=name)
            passes = result.verdict in ("identical", "equivalent")
            print(str(result).partition("\n")[0] if passes else result, flush=True)
            verdicts["passed" if passes else result.verdict] += 1
            for backward in (False, True):
                wrong = lockstep.diff_call(plain, with_an_error(fast, backward), example, speed=False, name=name)
                planted[wrong.verdict] += 1
                if wrong.verdict != "diverged":
                    print(f"With an error of 5% {'backward' if backward else 'forward'}:", wrong, flush=True)
    print(f"correct: {dict(verdicts)}; with an error: {dict(planted)}")
    passed_wrongly = planted["identical"] + planted["equivalent"]
    sys.exit(bool(verdicts["diverged"] or passed_wrongly or verdicts["passed"] < 0.95 * verdicts.total()))
