"""The few numbers that a long run notes of every step. harness/core/trace/pulses.cpp reads them."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._find.model_state import ModelState, held_by
from .._link.generators import States, states_of
from .._link.micro_batches import leaves
from .._measure.host import sample_of
from .._measure.sums import count_non_finite, is_plain, norms_of, projected_rows
from .._torch.hooks import eager, graphs_so_far, infers_shapes, outside_graphs
from .._torch.patches import Patch
from .wrappers import named_inputs, to_hook

SCHEDULED = ("params", "lr", "momentum", "betas")  # these settings of an optimizer may change at every step


@dataclass
class _Step:
    losses: list[torch.Tensor] = field(default_factory=list)
    gradients: list[torch.Tensor] = field(default_factory=list)  # their norms
    rates: list[float] = field(default_factory=list)
    skipped: bool = False
    rows: int = 0
    entered_with: States = ()
    repeats: bool = False  # whether it began where an earlier one did, in a stream that the loop draws from
    inputs: dict[str, list[tuple[torch.Tensor, int]]] = field(default_factory=lambda: defaultdict(list))
    kinds: dict[str, list[object]] = field(default_factory=lambda: defaultdict(list))


class Pulse:
    def __init__(self, state: ModelState, batch_dim: int, device: torch.device) -> None:
        self._state = state
        self._device = device
        self._batch_dim = batch_dim
        self._step = _Step()
        self._modules: list[nn.Module] = []
        self._unscaled: Any = None  # the loss that a scaler has just been given
        self._in_backward = False
        self._weights = torch.empty(0)  # a sample
        self._left: tuple[list[float], list[float]] = [], []  # samples of the weights and buffers, before the step
        self._left_generators: States = ()
        self._entered_before: set[int] = set()  # with these states of the generators
        self._calling: States | None = None  # those before the call of the model that is under way
        self._non_finite: int | None = None  # weights that were so from the start

    def install(
        self,
        undo: ExitStack,
        model: nn.Module | None,
        on_entering: Callable[[], None],
        on_leaving: Callable[[int, bool], None],
    ) -> None:
        """The two are called around each forward pass with gradients. `on_leaving` gets the step's samples so far, and
        whether the pass has drawn random numbers."""
        real_backward, real_scale = Patch.BACKWARD.current, Patch.SCALE_LOSS.current

        def before_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if self._in_backward or infers_shapes():
                return
            if not torch.is_grad_enabled():
                self._step.kinds["evaluation"] = [each.training for each in self._modules]
                return
            on_entering()
            self._calling = states_of(self._device)
            with torch._C.DisableTorchFunction():
                self._note_entering()
                self._note_call(named_inputs(module, args, kwargs, loosely=True))

        def after_forward(*_: Any) -> None:
            before, self._calling = self._calling, None
            if before is not None:
                on_leaving(self._step.rows, before != states_of(self._device))

        @eager
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            nested, self._in_backward = self._in_backward, True
            roots, self._unscaled = tensors if self._unscaled is None else self._unscaled, None
            self._step.losses += [each.detach() for _, each in leaves(roots, "") if each.numel() == 1 and not nested]
            try:
                real_backward(tensors, *args, **kwargs)
            finally:
                self._in_backward = nested

        def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
            self._unscaled = outputs
            return real_scale(scaler, outputs)

        if model is not None:
            self._modules = list(model.modules())
            hook = outside_graphs(before_forward)
            undo.enter_context(to_hook(model).register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
            undo.enter_context(to_hook(model).register_forward_hook(outside_graphs(after_forward)))
        Patch.BACKWARD.apply(undo, backward)
        Patch.SCALE_LOSS.apply(undo, scale)

    def before_step(self) -> None:
        with torch._C.DisableTorchFunction():
            self._left, self._left_generators = self._samples(), states_of(self._device)

    def _samples(self) -> tuple[list[float], list[float]]:
        return sample_of(self._trained(), 8).tolist(), sample_of(self._state.buffers().values(), 8).tolist()

    def _note_entering(self) -> None:
        """A later step takes over whatever the loop has done to the state between two steps, so that is a kind."""
        if not self._step.entered_with:
            self._step.entered_with = states_of(self._device)
            if self._left_generators:
                changed = [left != now for left, now in zip(self._left, self._samples(), strict=True)]
                self._step.kinds["changes"] += [changed] * any(changed)

    def _note_call(self, inputs: dict[str, Any]) -> None:
        kinds, calls = self._step.kinds, len(self._step.kinds["rows"])
        kinds["modes"].append([each.training for each in self._modules])
        for name, tensor in leaves(inputs, ""):
            if is_plain(tensor) and tensor.dim() > self._batch_dim and tensor.numel() > 0:
                rows = tensor.movedim(self._batch_dim, 0)
                self._step.inputs[f"input/{name}"].append((projected_rows(rows), len(rows)))
                kinds["rows"].append(len(rows))
                kinds["shapes"].append((name, rows.shape[1:], rows.dtype))
        self._step.rows += next((each for each in kinds["rows"][calls:] if isinstance(each, int)), 1)

    def before_update(self, optimizer: Optimizer, scale: torch.Tensor | float, skipped: torch.Tensor | bool) -> None:
        step, groups = self._step, optimizer.param_groups
        if step.entered_with and not step.gradients:
            draws = len({self._left_generators or step.entered_with, step.entered_with, states_of(self._device)}) > 1
            step.repeats = draws and hash(step.entered_with) in self._entered_before
            self._entered_before.add(hash(step.entered_with))
        with torch._C.DisableTorchFunction():
            if self._non_finite is None:
                self._non_finite = self._count_non_finite()
            gradients = [each.grad for each in held_by(optimizer)]
            step.gradients += [each / float(scale) for each in norms_of(each for each in gradients if each is not None)]
            step.rates += [float(group["lr"]) for group in groups if group.get("lr") is not None]
            step.skipped |= bool(skipped)
        step.kinds["gradients"].append([each is None for each in gradients])
        settings = [item for group in groups for item in group.items() if item[0] not in SCHEDULED]
        step.kinds["settings"].append([item for item in settings if isinstance(item[1], int | float)])

    def take(self) -> dict[str, Any]:
        """After the step's last update."""
        step, self._step = self._step, _Step()
        step.kinds["graphs"].append(graphs_so_far())
        with torch._C.DisableTorchFunction():
            weights, self._weights = self._weights, sample_of(self._trained(), per_tensor=8)
            inputs = {
                key: [*torch.stack([sums.cpu() for sums, _ in calls]).sum(0).tolist(), sum(rows for _, rows in calls)]
                for key, calls in step.inputs.items()
            }
            numbers = {
                "loss": sum(float(each) for each in step.losses if is_plain(each)) if step.losses else math.nan,
                "gradient": math.hypot(*(norm for each in step.gradients for norm in each.tolist())),
                "stride": float((self._weights - weights).norm()) if weights.shape == self._weights.shape else math.nan,
            }
            finite = self._count_non_finite() <= (self._non_finite or 0)
        return {name: number for name, number in numbers.items() if math.isfinite(number)} | {
            "rates": [rate if math.isfinite(rate) else None for rate in step.rates],
            "skipped": step.skipped,
            "finite": finite,
            "repeats": step.repeats,
            "inputs": {key: sums for key, sums in inputs.items() if all(map(math.isfinite, sums))},
            "kinds": {aspect: zlib.crc32(repr(seen).encode()) for aspect, seen in step.kinds.items() if seen},
        }

    def _count_non_finite(self) -> int:
        buffers = [each for each in self._state.buffers().values() if each.is_floating_point()]
        return count_non_finite([*self._trained(), *buffers])

    def _trained(self) -> list[torch.Tensor]:
        return [each for each in self._state.parameters.values() if each.requires_grad]
