"""The two sides of judging layer by layer. docs/traces.md describes the keys."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from .._find.model_state import ModelState
from .._link.micro_batches import LeaderBatch, MicroBatch
from .._link.request import Request
from .._measure.host import Tensors
from .._torch.functions import around_functions
from .._torch.patches import Patch
from .._vary.emulation import Emulation
from .._vary.lowering import LOSS_BITS, Lowering, like_the_leaders
from .._vary.widening import make_in_float64
from .cut_finder import CutFinder
from .fp8 import Fp8
from .products import Products, is_compiled
from .replicas import Share, copied_tensors
from .rounded_sums import RoundedSoftmaxSums
from .sites import Visitor
from .terms import Terms
from .visitors import ONLY_PRODUCTS, Follower, Keeper


class _Thread(threading.local):
    finder: CutFinder | None = None  # of the call that this thread is in
    replica: ExitStack | None = None


class Cuts:
    """Hears from the passes of a run with cuts."""

    def __init__(
        self,
        undo: ExitStack,
        state: ModelState,
        shards: int,
        request: Request,
        lowering: Lowering | None,
        emulation: Emulation | None,
        fp8: Fp8,
    ) -> None:
        self.lines: dict[str, str] = {}
        self._fp8 = fp8
        self._undo = undo
        self._state = state
        self._shards = shards
        self._request = request
        self._finder: tuple[MicroBatch, CutFinder] | None = None
        self._lowering = lowering
        self._emulation = emulation
        self._forward = ExitStack()
        self._loss_scale = 1.0
        self._keyed: Tensors = {}
        self._latest: MicroBatch | None = None  # of a leader
        self._thread = _Thread()
        self._finding = False
        self._has_narrow_loss = False  # the leader
        self._lock = threading.Lock()
        self._inner_derivatives = 0
        self._products: Products | None = None
        measures = request.follow is not None and not request.lowered and not state.sharded
        self._terms = Terms(state.parameters if measures else {}, self._aside)
        self._rounded_sums = RoundedSoftmaxSums(
            lambda edge, terms: self._terms.carry_to_cuts(edge, terms, self._scale_of_gradients())
        )
        around_functions(undo, self._apply)

    def _apply(self, _: type, run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        finder = self._thread.finder
        return run(*args) if finder is None else finder.apply(run, args)

    def ignore_inner_derivatives(self, in_a_pass: Callable[[], bool]) -> None:
        """What torch.autograd.grad finds within a pass is a part of a layer's own formula, such as its Jacobian."""
        run = Patch.BACKWARD_ENGINE.current

        def run_aside(*args: Any, **kwargs: Any) -> Any:
            with self._aside() if in_a_pass() and not kwargs.get("accumulate_grad") else nullcontext():
                return run(*args, **kwargs)

        Patch.BACKWARD_ENGINE.apply(self._undo, run_aside)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        with self._lock:
            self._inner_derivatives += 1
        try:
            yield
        finally:
            with self._lock:
                self._inner_derivatives -= 1

    def _scale_of_gradients(self) -> float:
        return 0 if self._inner_derivatives else self._loss_scale

    def inputs_for(self, inputs: Any, leader: LeaderBatch | None) -> Any:
        inputs = inputs if leader is None else like_the_leaders(inputs, leader.step, self._lowering is not None)
        if self._emulation is not None:
            self._emulation.take_inputs(inputs)
        return inputs

    def begin(
        self, model: nn.Module, micro_batch: MicroBatch, leader: LeaderBatch | None, places: torch.Tensor | None
    ) -> None:
        self._has_narrow_loss = leader is not None and bool(leader.step.get(LOSS_BITS) == 16)
        if self._lowering is not None and leader is not None:
            self._lowering.begin(leader.step)
        if leader is None:
            for name, parameter in self._state.parameters.items() if self._latest is None else ():
                if parameter.requires_grad:
                    self._undo.enter_context(parameter.register_hook(partial(self._note_partial_sum, name, None)))
            self._latest = micro_batch
        if self._request.float64:
            make_in_float64(self._forward)
        if any(map(is_compiled, model.modules())):
            if leader is None and not self._request.eager:
                self._watch_products(micro_batch)
                return
            self._forward.enter_context(torch.compiler.set_stance("force_eager"))
        if leader is not None:
            self._forward.enter_context(self._rounded_sums)
        if self._emulation is not None:
            self._emulation.round_in_place(self._state.parameters.values())
            self._emulation.on, self._emulation.rounds_targets = True, False
        if self._finder is None or self._finder[0] is not micro_batch:
            self._finder = micro_batch, self._new_finder(micro_batch, leader, places)
        self._finding = True
        self._forward.callback(setattr, self, "_finding", False)
        self._find_with(self._forward, self._finder[1])
        self._watch_leaves()

    def _watch_products(self, micro_batch: MicroBatch) -> None:
        self._products = self._products or Products(self._undo, self._state, self._scale_of_gradients, self._fp8)
        self._products.begin(micro_batch.cuts)
        self._forward.callback(self._products.end)
        self._keyed[ONLY_PRODUCTS] = torch.tensor(1, device="cpu")

    def _new_finder(
        self, micro_batch: MicroBatch, leader: LeaderBatch | None, places: torch.Tensor | None
    ) -> CutFinder:
        visitor: Visitor = (
            Keeper(micro_batch.cuts)
            if leader is None
            else Follower(self._keyed, leader, places, self._request.reach, self._request.fp8)
        )
        casts = self._lowering is not None and self._lowering.casts
        return CutFinder(
            self._state,
            visitor,
            self._scale_of_gradients,
            casts,
            self._terms,
            self._fp8,
            leader is not None and ONLY_PRODUCTS in leader.step,
            self.lines,
        )

    def _find_with(self, undo: ExitStack, finder: CutFinder) -> None:
        if (outer := self._thread.finder) is not None:
            outer.paused = True
            undo.callback(setattr, outer, "paused", False)
        undo.callback(setattr, self._thread, "finder", outer)
        self._thread.finder = undo.enter_context(finder)
        undo.callback(finder.enter_module, {})  # the graph's hooks hold the finder, so that must not hold the graph

    def enter_replica(
        self,
        replica: nn.Module,
        original: nn.Module,
        share: Share | None,
        leader: LeaderBatch | None,
        places: torch.Tensor | None,
    ) -> None:
        """`places` are those of the whole call."""
        if not self._finding or self._finder is None:
            return
        self._thread.replica = undo = ExitStack()
        finder = self._finder[1]
        if share is not None:
            finder = self._new_finder(share.micro_batch, leader, None if places is None else places[share.rows])
            finder.weight_dtypes = self._finder[1].weight_dtypes
            self._latest = share.micro_batch if leader is None and share.rows.start == 0 else self._latest
        for copy, tensor in copied_tensors(replica, original):
            name = finder.know_copy(copy, tensor)
            if name is not None and share is not None and leader is None and copy.requires_grad:
                copy.register_hook(partial(self._note_partial_sum, name, share.micro_batch))
        if leader is not None and self._thread.finder is None:
            undo.enter_context(self._rounded_sums)
        if finder is not self._thread.finder:
            self._find_with(undo, finder)

    def leave_replica(self) -> None:
        undo, self._thread.replica = self._thread.replica, None
        if undo is not None:
            undo.close()

    def _watch_leaves(self) -> None:
        """These hooks come after any of the script's own."""

        def enter(path: str, module: nn.Module, *_: Any) -> None:
            if not torch.compiler.is_compiling() and self._thread.finder is not None:
                self._thread.finder.enter_module(self._state.names_in(path, module))

        def leave(_: nn.Module, __: Any, output: Any) -> Any:
            finder = None if torch.compiler.is_compiling() else self._thread.finder
            return finder.leave_module(output) if finder is not None else None

        for path, module in self._state.leaves():
            self._forward.enter_context(module.register_forward_pre_hook(partial(enter, path, module)))
            self._forward.enter_context(module.register_forward_hook(leave))

    def end(self) -> None:
        self._forward.close()
        if self._lowering is not None:
            self._lowering.after_model()
        if self._emulation is not None:
            self._emulation.rounds_targets = self._has_narrow_loss

    def before_backward(self, losses: list[torch.Tensor], loss_scale: float, decides: bool) -> float:
        """Returns a further factor for the losses."""
        if self._emulation is not None:
            self._emulation.on = False
        further = self._lowering.before_backward(loss_scale) if self._lowering is not None else 1.0
        # DDP averages the parameters' gradients, and those of the activations must match them.
        self._loss_scale = loss_scale * further * self._shards
        self._keyed |= Lowering.needs(losses, loss_scale, self._finder[1].weight_dtypes if self._finder else set())
        if decides:
            self._keyed["cut/piecewise@called"] = torch.tensor(1, device="cpu")
        if self._products is not None:
            self._products.in_backward = True
        return further

    def after_backward(self) -> None:
        self._loss_scale = 1.0
        if self._products is not None:
            self._products.in_backward = False

    def _note_partial_sum(self, name: str, share: MicroBatch | None, gradient: torch.Tensor | None) -> None:
        """Each micro-batch's share of a gradient is rounded before the others can cancel it."""
        micro_batch, scale = share or self._latest, self._scale_of_gradients()
        if micro_batch is not None and scale and type(gradient) is torch.Tensor and gradient.layout == torch.strided:
            micro_batch.cuts.setdefault(f"{name}/partial", gradient.detach().norm().float().cpu() / scale)

    def take(self) -> Tensors:
        """What belongs to no micro-batch of this run's own."""
        if self._products is not None:
            self._products.end_step()
        if self._emulation is not None:
            self._emulation.on = False
        keyed, self._keyed, self._finder = self._keyed, {}, None
        return keyed | self._terms.take()
