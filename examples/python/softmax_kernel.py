"""A softmax in Triton, held to torch's: softmax_kernel.py broken|fixed. Without a GPU, Triton interprets it."""

import os
import sys

import torch

import lockstep

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

import triton  # noqa: E402
import triton.language as tl  # noqa: E402


@triton.jit  # type: ignore[untyped-decorator]
def kernel(into: tl.tensor, logits: tl.tensor, width: int, block: tl.constexpr, shifts: tl.constexpr) -> None:
    columns = tl.arange(0, block)
    places = tl.program_id(0) * width + columns
    x = tl.load(logits + places, mask=columns < width, other=-float("inf"))
    if shifts:
        x -= tl.max(x)
    powers = tl.exp(x)
    tl.store(into + places, powers / tl.sum(powers), mask=columns < width)


def main(variant: str) -> lockstep.Result:
    def softmax(x: torch.Tensor) -> torch.Tensor:
        into, (rows, width) = x.new_empty(x.shape), x.shape
        kernel[(rows,)](into, x.contiguous(), width, triton.next_power_of_2(width), variant == "fixed")
        return into

    torch.manual_seed(0)
    x = torch.randn(16, 100, device=DEVICE)
    torch.testing.assert_close(softmax(x), x.softmax(-1))
    return lockstep.diff_call(lambda x: x.softmax(-1), softmax, (x,))


if __name__ == "__main__":
    print(result := main(sys.argv[1]))
    sys.exit(result.verdict != "equivalent")
