"""Watches the forward and backward passes of a step."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .._link.micro_batches import Draw, LeaderBatch, MicroBatch
from .._measure.host import Tensors
from .._torch.cuda_graphs import around_replays, refuse_capture
from .._torch.hooks import eager, infers_shapes, outside_graphs
from .._torch.patches import Patch
from .._torch.tf32 import CUDA_OPERATORS, allows_tf32
from .._vary.batch_norm import BatchNormByMicroBatch, local_batch_norms
from .cuts import Cuts
from .draws import Draws, generator_state
from .fp8 import Fp8
from .handover import Targets, with_leaders_inputs
from .precision import decides, draws_unseen, formats_of, narrow_formats, nodes_behind
from .replay import Replay
from .replicas import Shares
from .unused_outputs import adopt_unused_rows
from .wrappers import innermost, named_inputs, only_wraps, to_hook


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
    compiled: bool = False
    fp8: bool = False
    inductor_draws: bool = False
    missed_inductors_draws: bool = False
    loss_scale: float = 1.0
    draws: list[Draw] = dataclasses.field(default_factory=list)  # besides those of its micro-batches
    keyed: Tensors = dataclasses.field(default_factory=dict)  # a follower's cuts, and its remarks on the draws
    lines: dict[str, str] = dataclasses.field(default_factory=dict)  # where each layer is called
    stage: str = ""  # tells the stages of a pipeline apart


class Passes:
    def __init__(
        self,
        model: nn.Module | None,
        parts: list[nn.Module],
        draws: Draws,
        batch_dim: int,
        cuts: Cuts | None,
        fp8: Fp8,
        loosely: bool,
        handover: Targets | None,
    ) -> None:
        """Each call of `model` is a micro-batch, which the calls of the other `parts` go on with. `loosely` allows for
        a leader that calls its model in another way."""
        self._cuts = cuts
        self._fp8 = fp8
        self._handover = handover
        self._leader: LeaderBatch | None = None
        self._model = to_hook(model) if model is not None else None
        self._parts = parts
        self._device = draws.device
        self._batch_dim = batch_dim
        self._loosely = loosely
        self._draws = draws
        self._latest: tuple[MicroBatch, torch.Tensor | None] | None = None  # with the leader's rows for its own
        self._batch_norm: BatchNormByMicroBatch | None = None
        self._replicated = self._model._modules.get("module") if self._model is not None else None
        self._shares: Shares | None = None
        self._seen = Seen()
        self._open: list[MicroBatch | None] = []  # the calls of the model that have not returned
        self._loss_scale = 1.0
        self.follows_float64 = False
        self.untrained_calls: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # layers that ran in training mode
        self._on_entering: Callable[[], None] = lambda: None

    def install(
        self, undo: ExitStack, adopt_batch_norm: bool, on_entering: Callable[[], None], on_backward: Callable[[], None]
    ) -> None:
        """`on_entering` is called before the first forward pass of each step that is watched, and `on_backward` before
        each backward pass."""
        self._on_entering = on_entering
        for module in [self._model, *self._parts] if self._model is not None else []:
            before, after = outside_graphs(self._before_forward), outside_graphs(self._after_forward)
            undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
            undo.enter_context(module.register_forward_hook(after, always_call=True))
        if self._replicated is not None:
            enter, leave = outside_graphs(self._before_replica), outside_graphs(self._after_replica)
            undo.enter_context(self._replicated.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
            undo.enter_context(self._replicated.register_forward_hook(leave, always_call=True))
        if self._cuts:
            self._cuts.ignore_inner_derivatives(self.running)
        if self._model is not None and adopt_batch_norm:
            self._batch_norm = BatchNormByMicroBatch(undo, nn.ModuleList([self._model, *self._parts]))
        around_replays(undo, self._replay)
        real_backward, real_scale = Patch.BACKWARD.current, Patch.SCALE_LOSS.current

        @eager
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            nested = self._draws.in_backward  # as a reentrant checkpoint's is
            cuts = self._cuts if self._draws.watching and not nested else None
            if self._draws.watching:
                if not nested:
                    on_backward()
                if self._handover is not None:
                    self._handover.before_backward()
                given = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
                roots, loss_scale = [root for root in given if isinstance(root, torch.Tensor)], self._loss_scale
                self._note_backward(roots, nested)
                if cuts and (further := cuts.before_backward(roots, loss_scale, self._seen.decides)) != 1:
                    tensors = [root * further for root in roots]
            self._draws.in_backward = True
            try:
                real_backward(tensors, *args, **kwargs)
            finally:
                self._draws.in_backward = nested
                self._draws.next_group()
                if cuts:
                    cuts.after_backward()

        def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
            scaled = real_scale(scaler, outputs)
            if self._draws.watching:
                refuse_capture("loss scaling")
                self._loss_scale = self._seen.loss_scale = scaler.get_scale()
            return scaled

        Patch.BACKWARD.apply(undo, backward)
        Patch.SCALE_LOSS.apply(undo, scale)

    def watch_formats(self, undo: ExitStack, layers: list[nn.Module], earlier: set[str]) -> None:
        self._seen.formats |= earlier

        def note(layer: nn.Module, _: Any, output: Any) -> None:
            if self._draws.watching:
                self._seen.formats |= narrow_formats(layer, output)
            self.untrained_calls.update([layer] * layer.training)

        for layer in layers:
            undo.enter_context(layer.register_forward_hook(outside_graphs(note)))

    def watch(self, watching: bool, led: Tensors | None, goes_on: bool = False) -> None:
        """`led` is the leader's step. With `goes_on`, the step's draws have been watched for a while."""
        self._leader = LeaderBatch(led) if led is not None else None
        if not (goes_on and self._draws.watching):
            self._draws.watch(watching, Replay(led, self.follows_float64) if led is not None else None)

    def running(self) -> bool:
        """Whether the loop is inside a forward or a backward pass."""
        return bool(self._open) or self._draws.in_backward

    def take(self) -> Seen:
        """All that was seen since the last call."""
        seen, self._seen = self._seen, Seen()
        if self._handover is not None:
            self._handover.leave()
        # Without outputs, the judge could not tell other noise from a wrong gradient.
        if seen.hidden_noise and not seen.micro_batches:
            raise RuntimeError(
                "cannot record a CUDA graph that draws random numbers and hides the model's outputs; switch dropout "
                "off, or graph the model with torch.cuda.make_graphed_callables and pass that module to lockstep.record"
            )
        self._draws.unseen |= seen.hidden_noise
        # An evaluation that forgot no_grad is still no part of the step.
        seen.micro_batches = [
            micro_batch for micro_batch in seen.micro_batches if micro_batch.training
        ] or seen.micro_batches
        seen.unseen_noise, seen.unmatched_noise = self._draws.unseen, self._draws.unmatched
        seen.inductor_draws, seen.missed_inductors_draws = self._draws.by_inductor, self._draws.missed_inductors
        seen.ambiguous = self._leader is not None and self._leader.ambiguous
        seen.draws, seen.keyed = self._draws.take()
        seen.fp8, formats = self._fp8.is_used, self._fp8.take()
        seen.keyed |= self._cuts.take() | formats if self._cuts else {}
        seen.lines = self._cuts.lines if self._cuts else {}
        self._latest = None
        return seen

    def _note_backward(self, roots: list[torch.Tensor], nested: bool) -> None:
        """A nested backward pass has no loss, but it shows a part of the graph that the outer one could not."""
        for root in roots:
            nodes = nodes_behind(root)
            self._seen.formats |= formats_of(nodes, self._device.type == "cuda" or root.is_cuda)
            self._seen.compiled |= any(node.name() == "CompiledFunctionBackward" for node in nodes)
            self._seen.decides |= any(map(decides, nodes))
            self._draws.unseen |= any(map(draws_unseen, nodes))
        if not nested:
            refuse_capture("a backward pass")
            self._seen.losses += [root.item() / self._loss_scale for root in roots if root.numel() == 1]
            self._loss_scale = 1.0

    @contextmanager
    def _replay(self) -> Iterator[None]:
        if not self._draws.watching:
            yield
            return
        self._seen.hidden_tf32 |= any(map(allows_tf32, CUDA_OPERATORS))
        before = generator_state(self._device)
        yield
        self._seen.hidden_noise |= not torch.equal(before, generator_state(self._device))

    def _before_forward(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Any] | None:
        if not self._draws.watching or self.running() or not torch.is_grad_enabled() or infers_shapes():
            self._open.append(None)
            return None
        if model is self._model:
            if self._handover is not None:
                self._handover.leave()
                if self._leader is not None:
                    named = named_inputs(model, args, kwargs, self._loosely)
                    args, kwargs = with_leaders_inputs((args, kwargs), named, self._leader, self._draws.rank)
            if self._cuts:
                args, kwargs = self._cuts.inputs_for((args, kwargs), self._leader)
            self._latest = self._new_micro_batch(model, args, kwargs)
            if self._replicated is not None and only_wraps(model, self._replicated):
                self._shares = Shares(self._latest[0], self._replicated, self._batch_dim)
        self._open.append(self._latest[0] if self._latest else None)
        if self._latest is None:
            return None
        micro_batch, places = self._latest
        self._seen.batch_norm |= any(layer.training for layer in local_batch_norms(model))
        self._draws.begin(micro_batch, places)
        if self._batch_norm and self._leader and places is not None:
            self._batch_norm.begin(self._leader, places)
        if self._cuts:
            self._cuts.begin(model, micro_batch, self._leader, places)
        return (args, kwargs) if self._cuts or self._handover else None

    def _before_replica(self, replica: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A replica has the hooks of its original. DataParallel calls each on a thread of its own."""
        share = self._shares.claim(replica, (args, kwargs)) if self._shares is not None else None
        self._draws.enter_replica(share.rows.start if share is not None else None)
        if self._shares is None or self._replicated is None or self._latest is None:
            return
        if self._batch_norm:
            self._batch_norm.leave_out(replica, self._replicated)
        if self._cuts:
            self._cuts.enter_replica(replica, self._replicated, share, self._leader, self._latest[1])

    def _after_replica(self, *_: Any) -> None:
        if self._cuts:
            self._cuts.leave_replica()

    def _new_micro_batch(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[MicroBatch, torch.Tensor | None]:
        refuse_capture("a forward pass")
        if not self._seen.micro_batches:
            self._on_entering()
        micro_batch = MicroBatch(training=innermost(model).training, replica=self._draws.rank)
        micro_batch.add("input", named_inputs(model, args, kwargs, self._loosely), self._batch_dim)
        with torch._C.DisableTorchFunction():
            places = self._leader.claim(micro_batch, self._loosely) if self._leader else None
        self._seen.all_claimed &= places is not None or not micro_batch.training
        return micro_batch, places

    def _after_forward(self, model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        micro_batch = self._open.pop() if self._open else None
        if micro_batch is None:
            return
        if self._cuts:
            self._cuts.end()
        self._draws.end()
        if self._batch_norm:
            self._batch_norm.end()
        if model is not self._model:
            return
        micro_batch.add("output", output, self._batch_dim)
        shares, self._shares = self._shares, None
        self._seen.micro_batches += shares.micro_batches() if shares is not None else [micro_batch]
        if self._loosely and self._leader and self._latest and self._latest[1] is not None and self._batch_dim == 0:
            adopt_unused_rows(micro_batch, output, self._leader.step, self._latest[1])
        if self._handover is not None and self._latest is not None:
            self._handover.after_model(micro_batch, output, self._leader, self._latest[1])
