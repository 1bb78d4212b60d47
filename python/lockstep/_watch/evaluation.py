"""The evaluation and the weights that a user would save, which may be stale while every step is right."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from .._find.model_state import Model, tensors_of
from .._link.micro_batches import leaves
from .._measure.host import Tensors, on_host


def is_due(step: int, steps: int) -> bool:
    """After the last step and the second, so that the steps after that show what it left behind."""
    return step in (1, steps - 1)


@dataclass
class Evaluation:
    model: Model
    device: torch.device
    evaluate: Callable[[], Any] | None
    export: Model | Callable[[], Model] | None

    def kinds(self) -> list[str]:
        return ["eval"] * (self.evaluate is not None) + ["export"] * (self.export is not None)

    def run(self) -> Tensors:
        """The loop would not have done this here, so it leaves the generators and the training mode as they were."""
        found: Tensors = {}
        if not self.kinds():
            return found
        with ExitStack() as undo:
            undo.enter_context(torch.no_grad())
            undo.enter_context(torch.random.fork_rng([self.device] if self.device.type == "cuda" else []))
            roots = [self.model] if isinstance(self.model, nn.Module) else self.model
            for root in roots if isinstance(roots, Sequence) else ():
                for module in root.modules():
                    undo.callback(setattr, module, "training", module.training)
            if self.evaluate is not None:
                results = tree_map_only(
                    float, lambda number: torch.tensor(number, dtype=torch.float64), self.evaluate()
                )
                found |= {f"eval/{name or 0}": on_host(result) for name, result in leaves(results, "")}
                if not found:
                    raise ValueError("evaluate= returned no tensor; return the model's outputs, or a loss")
            if self.export is not None:
                saved = self.export if isinstance(self.export, nn.Module | Sequence | Mapping) else self.export()
                found |= {f"export/{name}": on_host(tensor) for name, tensor in tensors_of(saved).items()}
        return found
