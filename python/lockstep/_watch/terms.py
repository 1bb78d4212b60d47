"""A gradient is a sum that may all but cancel. Its rounding goes by the terms, which this measures.

The gradient at a small parameter's cut is sent back to it once more with random signs. The result then has the size of
the root of the terms' summed squares, whatever the operator.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from .._measure.host import Tensors

FEW_ELEMENTS = 32  # as kFewElements in harness/core/judge/margins.hpp
NUMBERS = 16  # that each estimate rests on
CUTS = "lockstep"  # in a node's metadata: for each of its results that is a cut, the names


def _cuts_behind(start: GradientEdge) -> dict[tuple[Any, int], list[str]]:
    found, seen = {}, set()
    waiting: list[tuple[Any, int]] = [(start.node, start.output_nr)]
    while waiting:
        node, place = edge = waiting.pop()
        if node is not None and edge not in seen:
            seen.add(edge)
            if names := node.metadata.get(CUTS, {}).get(place):
                found[edge] = names
            else:
                waiting += node.next_functions
    return found


class Terms:
    def __init__(self, parameters: Tensors, aside: Callable[[], AbstractContextManager[None]]) -> None:
        """No cut hears of the backward passes within `aside`."""
        self.small = {
            name: each for name, each in parameters.items() if each.numel() < FEW_ELEMENTS and each.requires_grad
        }
        self._aside = aside
        self._squares: dict[str, float] = defaultdict(float)
        # Not in the hooks, since Python cannot collect a cycle through the graph.
        self._waiting: dict[object, tuple[GradientEdge, list[tuple[torch.Tensor, str]]]] = {}
        self._generator = torch.Generator().manual_seed(0)

    def watch(self, result: torch.Tensor, operands: list[tuple[torch.Tensor, str]], scale: Callable[[], float]) -> None:
        """Each operand is used by this operator alone, and is computed from the parameter of that name."""
        self._waiting[ticket := object()] = get_gradient_edge(result), operands

        def measure(gradient: torch.Tensor | None) -> None:
            if ticket not in self._waiting or gradient is None or not scale():
                return
            edge, sources = self._waiting.pop(ticket)
            factor = scale()
            draws = math.ceil(NUMBERS / max(1, min(self.small[name].numel() for _, name in sources)))
            with self._aside(), torch._C.DisableTorchFunction():
                for _ in range(draws):
                    signs = 2 * torch.randint(2, gradient.shape, generator=self._generator, device="cpu") - 1
                    signed = gradient.detach() * signs.to(gradient)
                    sent = _back(edge, [operand for operand, _ in sources], signed)
                    for (operand, name), slope in zip(sources, sent, strict=True):
                        (total,) = (None,) if slope is None else _back(operand, [self.small[name]], slope)
                        if total is not None:
                            self._squares[name] += float(total.to_dense().norm() / factor) ** 2 / draws

        result.register_hook(measure)

    def carry_to_cuts(self, edge: GradientEdge, terms: torch.Tensor, scale: float) -> None:
        """These are in the gradient at that edge, and so in those of the next cuts."""
        with self._aside(), torch._C.DisableTorchFunction():
            cuts = _cuts_behind(edge) if scale else {}
            carried = _back(edge, [GradientEdge(*each) for each in cuts], terms) if cuts else ()
            for names, each in zip(cuts.values(), carried, strict=True):
                for name in names if each is not None else ():
                    self._squares[f"{name}.grad"] += (
                        float(torch.linalg.vector_norm(each, dtype=torch.float64) / scale) ** 2
                    )

    def take(self) -> Tensors:
        self._waiting.clear()
        squares, self._squares = self._squares, defaultdict(float)
        return {
            f"cut/{name}/terms@step": torch.tensor(math.sqrt(each), dtype=torch.float64, device="cpu")
            for name, each in squares.items()
            if math.isfinite(each)
        }


def _back(output: Any, inputs: list[Any], gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return torch.autograd.grad([output], inputs, [gradient], retain_graph=True, allow_unused=True)
