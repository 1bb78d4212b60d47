"""The two sides of `diff_call`: which of their weights belong together, and the reference in each format."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._link.request import Request
from .._measure.host import Tensors
from .._measure.sums import is_plain
from .._torch.cuda_graphs import Captures
from .._torch.patches import Patch
from .._torch.tf32 import allows_tf32, keep_tf32
from .._vary.widening import Widening, make_in_float64
from .._watch.precision import FORMATS, coarsest, format_of
from .arguments import Arguments, is_cast, is_real
from .derived import is_dense
from .holdings import keep_attributes, keep_values
from .side import Outcome, Passes, Refusal, Side, set_gradient_aside
from .state import State
from .weights import Weights

WITH_CUTS = Request(True, True, 0, 0, False, 0, False, False, False, None, None)


@dataclass(frozen=True)
class Arithmetic:
    """How the reference departs from its own."""

    weights: torch.dtype | None = None  # if not each in its namesake's dtype
    arguments: torch.dtype | None = None
    autocast: tuple[str, torch.dtype] | None = None
    tf32: bool = False


class _Names(TorchFunctionMode):
    def __init__(self, called: set[str]) -> None:
        super().__init__()
        self._called = called

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not torch.compiler.is_compiling():
            self._called.add(getattr(func, "__name__", "").split(".")[0].strip("_"))
        return func(*args, **(kwargs or {}))


class Pair:
    def __init__(self, undo: ExitStack, plain: Side, fast: Side, first: Arguments, precision: str | None) -> None:
        self.plain, self.fast = plain, fast
        self.adopts_state = False
        self.called: set[str] = set()  # the reference's operators
        self.has_float64 = True
        self._declared = precision
        self._autocast: tuple[str, torch.dtype] | None = None  # that the candidate has entered
        keep_attributes(undo, [*plain.modules, *fast.modules])
        self._kept = keep_values(undo, [*plain.held(), *fast.held()])
        for side in (plain, fast):
            side.keep_modules_that_run(first)
        if plain.state is not None and fast.state is not None:
            theirs = {f"param/{name}": each for name, each in fast.state.parameters.items()}
            plain.state.take_names_of(fast.state.order(), theirs)
        self.namesakes = self._namesakes()
        self.apart = [name for name, (own, theirs) in self.namesakes.items() if not is_cast(own, theirs)]
        self.state = State(plain, fast, self._kept)
        # Code for inference may rightly have packed its weights once.
        trained = (
            theirs
            for name, (own, theirs) in self.namesakes.items()
            if own.requires_grad and theirs.requires_grad and torch.is_grad_enabled() and name not in self.apart
        )
        self.weights = Weights((each for each in trained if is_real(each) and is_dense(each)), self._kept)
        undo.callback(self.weights.choose, False)

    def constant_weights(self, derives: bool) -> list[str]:
        """Those whose elements are all equal in every call."""
        moved = set(map(id, self.weights.trained if derives else ()))
        return [
            name
            for name, each in self.fast.parameters().items()
            if id(each) not in moved and is_real(each) and is_dense(each) and each.min() == each.max()
        ]

    def _namesakes(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """The reference's parameter and the candidate's, by the candidate's name."""
        own, theirs = self.plain.parameters(), self.fast.parameters()
        by_identity = {id(each): name for name, each in theirs.items()}
        names = {name: by_identity.get(id(each), name) for name, each in own.items()}
        found = {
            names[name]: (each, theirs[names[name]])
            for name, each in own.items()
            if names[name] in theirs and theirs[names[name]].shape == each.shape
        }
        left = [name for name in theirs if name not in found]
        for each in (each for name, each in own.items() if names[name] not in found):
            if (name := next((one for one in left if is_cast(each, theirs[one])), None)) is not None:
                found[name] = each, theirs[left.pop(left.index(name))]
        return found

    def results(self, outcome: Outcome, side: Side) -> tuple[Tensors, list[str]]:
        """Under their keys; and the parameters with a gradient that have no namesake."""
        if any(id(each) not in self._kept for each in side.loose.values()):  # the graph has shown more
            self.namesakes = self._namesakes()
        names = {id(both[side is self.fast]): name for name, both in self.namesakes.items()}
        tensors = {f"output/{name}": each for name, each in outcome.outputs.items()}
        for key, gradient in outcome.gradients.items():
            if isinstance(key, str):
                tensors[f"grad/{self.key_of_argument(key)}"] = gradient
            elif key in names:
                tensors[f"grad/{names[key]}"] = gradient
        alone = [name for name, each in side.parameters().items() if id(each) in outcome.gradients.keys() - names]
        return tensors, alone

    def key_of_argument(self, name: str) -> str:
        return f"args.{name}" if name in self.namesakes else name

    def call_candidate(self, own: Arguments, given: Arguments, passes: Passes) -> Outcome:
        enter = Patch.ENTER_AUTOCAST.current

        def enter_and_note(scope: Any) -> Any:
            if scope._enabled and scope.fast_dtype.itemsize == 2:
                self._autocast = scope.device, scope.fast_dtype
            return enter(scope)

        with ExitStack() as undo:
            Patch.ENTER_AUTOCAST.apply(undo, enter_and_note)
            return self.fast.call(own, given, passes)

    def format_of(self, arguments: Arguments, own: Outcome, candidate: Outcome) -> str:
        """That of what goes in and of what the reference returns, unless the candidate has declared a narrower."""
        tensors = [*arguments.tensors.values(), *self.fast.model.parameters(), *own.outputs.values()]
        formats = [format_of(each.dtype) for each in tensors if is_real(each) or each.is_complex()]
        formats += [format_of(self._autocast[1])] if self._autocast else []
        formats += [
            format_of(torch.get_autocast_dtype(each)) for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)
        ]
        in_cudnn = any(each.startswith(("conv", "lstm", "gru", "rnn")) for each in self.called)
        tf32 = candidate.tf32 or (in_cudnn and any(each.is_cuda for each in tensors) and allows_tf32("conv"))
        formats += ["tf32"] * (tf32 and "float32" in formats)
        return coarsest([*formats, self._declared or FORMATS[0]])

    def candidates_arithmetic(self, candidate: Outcome) -> Arithmetic:
        if self._declared in ("float32", "float16", "bfloat16") and self._autocast is None:
            return Arithmetic(getattr(torch, self._declared), getattr(torch, self._declared))
        theirs = {theirs.dtype for own, theirs in self.namesakes.values() if is_real(own) and own.dtype != theirs.dtype}
        all_narrow = all(each.element_size() <= 2 for _, each in self.namesakes.values())
        arguments = theirs.pop() if theirs and all_narrow and self._autocast is None else None
        return Arithmetic(None, arguments, self._autocast, candidate.tf32 or self._declared == "tf32")

    def call_reference(self, given: Arguments, buffers: Tensors, arithmetic: Arithmetic, passes: Passes) -> Outcome:
        """From the candidate's `buffers`."""

        @contextmanager
        def forward() -> Iterator[None]:
            with ExitStack() as undo:
                if arithmetic.autocast is not None:
                    undo.enter_context(torch.autocast(*arithmetic.autocast))
                undo.enter_context(passes.forward())
                if arithmetic.weights == torch.float64:
                    undo.enter_context(_Names(self.called))
                yield

        with ExitStack() as undo:
            self._load(undo, buffers, arithmetic)
            own = given.copies(arithmetic.arguments)
            if arithmetic.tf32:
                keep_tf32(undo)
                torch.set_float32_matmul_precision("high")
            if arithmetic.weights == torch.float64:
                if "torch._dynamo" in sys.modules:
                    undo.enter_context(torch.compiler.set_stance("force_eager"))
                Widening(undo, WITH_CUTS, Captures(undo)).widen([])
                make_in_float64(undo)
            return self.plain.call(own, given, replace(passes, forward=forward))

    def call_truth(self, given: Arguments, buffers: Tensors, passes: Callable[[], Passes]) -> Outcome:
        """It is only called on what the reference has taken in a narrower format."""
        if self.has_float64:
            try:
                return self.call_reference(given, buffers, Arithmetic(torch.float64, torch.float64), passes())
            except Refusal:
                self.has_float64 = False
        try:
            return self.call_reference(given, buffers, Arithmetic(torch.float32, torch.float32), passes())
        except Refusal:
            return self.call_reference(given, buffers, Arithmetic(), passes())

    def _load(self, undo: ExitStack, buffers: Tensors, arithmetic: Arithmetic) -> None:
        """The tensors keep their identity, and get other memory for the time being."""
        keep_attributes(undo, self.plain.modules)
        buffers = self.state.for_the_reference(buffers, self.adopts_state)
        values = {id(each): buffers[name] for name, each in self.plain.buffers().items() if name in buffers}
        dtypes = {id(own): theirs.dtype for own, theirs in self.namesakes.values()}
        for name, (own, theirs) in self.namesakes.items():
            if self.adopts_state or name not in self.apart:
                values[id(own)] = self._kept.get(id(theirs), theirs)
        loose = set(map(id, self.plain.loose.values()))
        is_buffer = set(map(id, [*self.plain.model.buffers(), *self.plain.buffers().values()]))
        for tensor in {id(each): each for each in self.plain.held() if each.is_leaf and is_plain(each)}.values():
            set_gradient_aside(undo, tensor)
            new = values.get(id(tensor), tensor).detach()
            new = new if new.shape == tensor.shape else tensor.detach()
            is_lent = id(tensor) in values and id(tensor) not in loose
            usual = dtypes.get(id(tensor), new.dtype if is_lent else arithmetic.arguments or tensor.dtype)
            dtype = (arithmetic.weights or usual) if is_real(tensor) and is_real(new) else tensor.dtype
            if id(tensor) in is_buffer or id(tensor) in values or dtype != tensor.dtype:
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = new.to(tensor.device, dtype, copy=id(tensor) in is_buffer)
