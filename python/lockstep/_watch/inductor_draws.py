"""Sees the numbers of Inductor's own generator, which its kernels make from a few seeds."""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from .._torch.inductor import Mask, Notes, Random, around_code
from .draws import Draws


def watch_inductors_draws(undo: ExitStack, draws: Draws) -> None:
    def run_and_read(notes: Notes, inputs: list[Any], run: Callable[[], Any]) -> Any:
        if not draws.watching or draws.in_backward or not notes["draws"]:
            return run()
        sizes = {symbol: inputs[place] for symbol, place in notes["sizes"].items()}
        with draws.taking_seeds() as seeds:
            outputs = run()
        with torch._C.DisableTorchFunction():
            for random in notes["draws"]:
                if random is None or not seeds:
                    draws.miss_inductors()
                elif random["output"] is not None:
                    draws.add(random["kind"], random["law"], outputs[random["output"]])
                else:
                    draws.add(random["kind"], random["law"], _made_again(random, seeds[-1], sizes))
        return outputs

    around_code(undo, run_and_read)


def _made_again(random: Random, seeds: torch.Tensor, sizes: dict[Any, int]) -> torch.Tensor:
    """Each number depends on the seed and on its own place alone."""
    shape = [int(each if isinstance(each, int) else each.subs(sizes)) for each in random["shape"]]
    count = math.prod(shape)
    generate = _generator(random["kind"], tuple(random["law"]), random["mask"])
    with torch.no_grad(), torch._C._DisableAutocast():
        # A length of 0 or 1 would be compiled for by itself.
        numbers = generate(seeds[random["seed"]].reshape(1).clone(), seeds.new_empty(count + 2, 0))
    return numbers[:count].view(shape).permute(random["axes"])


@functools.cache
def _generator(kind: str, law: tuple[float, ...], mask: Mask | None) -> Callable[..., torch.Tensor]:
    """Inductor compiles this too, since it knows best what it rounds on the way. In a graph, the numbers of the law
    are constants."""
    graph, prims = torch.fx.Graph(), torch.ops.prims
    seed = graph.call_function(prims.inductor_lookup_seed.default, (graph.placeholder("seeds"), 0))
    shape = [graph.call_method("size", (graph.placeholder("like"), 0))]
    if kind == "random":
        numbers = graph.call_function(prims.inductor_randint.default, (*law, shape, seed))
    else:
        mode = "randn" if kind == "normal" else "rand"
        numbers = graph.call_function(prims.inductor_random.default, (shape, seed, mode))
    if mask is not None:
        numbers = graph.call_method(mask[1], (graph.call_method("to", (numbers, mask[0])), mask[2]))
    graph.output(numbers)
    options: dict[str, Any] = {"emulate_precision_casts": mask is not None and mask[3]}
    return torch.compile(torch.fx.GraphModule({}, graph).forward, dynamic=True, fullgraph=True, options=options)
