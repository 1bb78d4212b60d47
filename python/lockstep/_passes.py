"""Watches the forward and backward passes of a step."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ._batch_norm import BatchNormByMicroBatch, local_batch_norms
from ._cuda_graphs import around_replays, refuse_capture
from ._cuts import Cuts
from ._dropout import Dropout, generator_state
from ._files import Tensors
from ._hooks import eager, replace
from ._micro_batches import LeaderBatch, MicroBatch, arguments_by_name
from ._precision import CUDA_OPERATORS, allows_tf32, decides, draws_unseen, formats_of, nodes_behind


@dataclasses.dataclass
class Seen:
    """What one rank saw of one step."""

    micro_batches: list[MicroBatch] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    formats: set[str] = dataclasses.field(default_factory=set)
    hidden_tf32: bool = False  # whether a CUDA graph was replayed while TF32 was allowed
    hidden_noise: bool = False  # whether a replay drew random numbers
    batch_norm: bool = False  # whether one trained on a micro-batch alone
    all_claimed: bool = True  # whether the leader had every sample
    ambiguous: bool = False
    decides: bool = False  # whether rounding could flip a ReLU, a maximum or the like
    unseen_noise: bool = False
    unmatched_noise: bool = False
    cuts: Tensors = dataclasses.field(default_factory=dict)  # besides those of its micro-batches


def _innermost(model: nn.Module) -> nn.Module:
    while hasattr(model, "_orig_mod") or isinstance(model, DistributedDataParallel | nn.DataParallel):
        model = next(model.children())
    return model


class Passes:
    def __init__(
        self, model: object, device: torch.device, rank: int, batch_dim: int, keeps_masks: bool, cuts: Cuts | None
    ) -> None:
        self._cuts = cuts
        self._leader: LeaderBatch | None = None
        # A loop may call the module inside DDP, but inside torch.compile a hook would be traced.
        self._model = model.module if isinstance(model, DistributedDataParallel) else model
        self._device = device
        self._rank = rank
        self._batch_dim = batch_dim
        self._dropout = Dropout(device, keeps_masks)
        self._batch_norm: BatchNormByMicroBatch | None = None
        self._seen = Seen()
        self._open: list[MicroBatch | None] = []  # the calls of the model that have not returned
        self._loss_scale = 1.0
        self._on_entering: Callable[[], None] = lambda: None

    def install(self, undo: ExitStack, adopt_batch_norm: bool, on_entering: Callable[[], None]) -> None:
        """`on_entering` is called before the first forward pass of each step that is watched."""
        self._on_entering = on_entering
        if isinstance(self._model, nn.Module):
            undo.enter_context(
                self._model.register_forward_pre_hook(self._before_forward, with_kwargs=True, prepend=True)
            )
            undo.enter_context(self._model.register_forward_hook(self._after_forward, always_call=True))
            self._batch_norm = BatchNormByMicroBatch(undo, self._model) if adopt_batch_norm else None
        self._dropout.install(undo)
        around_replays(undo, self._replay)
        real_backward, real_scale = torch.autograd.backward, torch.amp.GradScaler.scale

        @eager
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            nested = self._dropout.in_backward  # as a reentrant checkpoint's is
            cuts = self._cuts if self._dropout.watching and not nested else None
            if self._dropout.watching:
                given = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
                roots, loss_scale = [root for root in given if isinstance(root, torch.Tensor)], self._loss_scale
                self._note_backward(roots, nested)
                if cuts and (further := cuts.before_backward(roots, loss_scale, self._seen.decides)) != 1:
                    tensors = [root * further for root in roots]
            self._dropout.in_backward = True
            try:
                real_backward(tensors, *args, **kwargs)
            finally:
                self._dropout.in_backward = nested
                if cuts:
                    cuts.after_backward()

        def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
            scaled = real_scale(scaler, outputs)
            if self._dropout.watching:
                refuse_capture("loss scaling")
                self._loss_scale = scaler.get_scale()
            return scaled

        replace(undo, torch.autograd, "backward", backward)
        replace(undo, torch.amp.GradScaler, "scale", scale)

    def watch(self, watching: bool, leader: LeaderBatch | None) -> None:
        self._dropout.watching, self._leader = watching, leader

    def running(self) -> bool:
        """Whether the loop is inside a forward or a backward pass."""
        return bool(self._open) or self._dropout.in_backward

    def take(self) -> Seen:
        """All that was seen since the last call."""
        seen, self._seen = self._seen, Seen()
        # Without outputs, the judge could not tell other noise from a wrong gradient.
        if seen.hidden_noise and not seen.micro_batches:
            raise RuntimeError(
                "cannot record a CUDA graph that draws random numbers and hides the model's outputs; switch dropout "
                "off, or graph the model with torch.cuda.make_graphed_callables and pass that module to lockstep.record"
            )
        self._dropout.unseen |= seen.hidden_noise
        # An evaluation that forgot no_grad is still no part of the step.
        seen.micro_batches = [
            micro_batch for micro_batch in seen.micro_batches if micro_batch.training
        ] or seen.micro_batches
        seen.unseen_noise, seen.unmatched_noise = self._dropout.unseen, self._dropout.unmatched
        seen.ambiguous = self._leader is not None and self._leader.ambiguous
        seen.cuts = self._cuts.take() if self._cuts else {}
        self._dropout.forget()
        return seen

    def _note_backward(self, roots: list[torch.Tensor], nested: bool) -> None:
        """A nested backward pass has no loss, but it shows a part of the graph that the outer one could not."""
        for root in roots:
            nodes = nodes_behind(root)
            self._seen.formats |= formats_of(nodes, self._device.type == "cuda" or root.is_cuda)
            self._seen.decides |= any(map(decides, nodes))
            self._dropout.unseen |= any(map(draws_unseen, nodes))
        if not nested:
            refuse_capture("a backward pass")
            self._seen.losses += [root.item() / self._loss_scale for root in roots if root.numel() == 1]
            self._loss_scale = 1.0

    @contextmanager
    def _replay(self) -> Iterator[None]:
        if not self._dropout.watching:
            yield
            return
        self._seen.hidden_tf32 |= any(map(allows_tf32, CUDA_OPERATORS))
        before = generator_state(self._device)
        yield
        self._seen.hidden_noise |= not torch.equal(before, generator_state(self._device))

    @eager
    def _before_forward(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Any] | None:
        if not self._dropout.watching or self.running() or not torch.is_grad_enabled():
            self._open.append(None)
            return None
        if self._cuts:
            args, kwargs = self._cuts.inputs_for((args, kwargs), self._leader)
        refuse_capture("a forward pass")
        if not self._seen.micro_batches:
            self._on_entering()
        micro_batch = MicroBatch(training=_innermost(model).training, replica=self._rank)
        self._open.append(micro_batch)
        micro_batch.add("input", arguments_by_name(_innermost(model), args, kwargs), self._batch_dim)
        places = self._leader.claim(micro_batch) if self._leader else None
        self._seen.all_claimed &= places is not None or not micro_batch.training
        self._seen.batch_norm |= any(layer.training for layer in local_batch_norms(model))
        self._dropout.begin(micro_batch, (self._leader, places) if self._leader and places is not None else None)
        if self._batch_norm and self._leader and places is not None:
            self._batch_norm.begin(self._leader, places)
        if self._cuts:
            self._cuts.begin(model, micro_batch, self._leader, places)
        return (args, kwargs) if self._cuts else None

    @eager
    def _after_forward(self, model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        micro_batch = self._open.pop() if self._open else None
        if micro_batch is None:
            return
        if self._cuts:
            self._cuts.end()
        self._dropout.end()
        if self._batch_norm:
            self._batch_norm.end()
        micro_batch.add("output", output, self._batch_dim)
        self._seen.micro_batches += _by_replica(micro_batch, model)


def _by_replica(micro_batch: MicroBatch, model: nn.Module) -> list[MicroBatch]:
    """DataParallel on several GPUs has split the call, and has drawn its masks on threads of its own."""
    if not isinstance(model, nn.DataParallel) or len(model.device_ids) < 2:
        return [micro_batch]
    return [
        MicroBatch(
            micro_batch.training,
            replica,
            len(rows),
            {key: tensor[rows] for key, tensor in micro_batch.tensors.items()},
            micro_batch.omitted,
        )
        for replica, rows in enumerate(torch.arange(micro_batch.rows).chunk(len(model.device_ids)))
    ]
