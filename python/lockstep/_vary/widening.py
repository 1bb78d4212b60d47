"""Runs a training in float64, whatever dtypes its code names."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from .._link.request import Request
from .._torch.cuda_graphs import Captures
from .._torch.patches import Patch
from .._torch.sharding import is_sharded
from .._torch.threads import in_other_threads
from .._torch.zero import before_zero_flattens
from .narrow_functions import NarrowFunctions
from .roundings import Roundings

NARROW = (torch.float32, torch.float16, torch.bfloat16)
CASTS = ("float", "half", "bfloat16", "double")
MAKERS = ("zeros", "ones", "full", "empty")
# These give the same numbers in a wider dtype. Others that take one draw numbers, or read bytes as that dtype.
TAKING_A_DTYPE = (
    *("to", "type", "tensor", "as_tensor", "new_tensor", "scalar_tensor", "arange", "linspace", "logspace", "eye"),
    *(form.format(maker) for maker in MAKERS for form in ("{}", "{}_like", "new_{}")),
)
WITHOUT_FLOAT64 = ("grouped_mm",)  # these run in float32, which the trace's precision then shows


class Widening:
    """Once `widen` is called, all that is computed from a float64 tensor stays in float64."""

    def __init__(self, undo: ExitStack, request: Request, captures: Captures) -> None:
        self.roundings = Roundings(undo, request)
        self._undo = undo
        self._captures = captures
        self._mode: _StayWide | None = None

    def widen(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.dtype in NARROW:
                self._captures.refuse_rebinding()
                gradient, tensor.grad = tensor.grad, None
                wide: Any = tensor.detach().double()
                if (
                    (flat := tensor._base) is not None
                    and flat.dim() == 1
                    and flat.nbytes == flat.untyped_storage().nbytes()
                ):
                    flat.data = flat.data.double()
                    wide = flat.detach().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
                tensor.data = wide
                if is_sharded(tensor):
                    tensor._local_tensor, tensor._spec = wide._local_tensor, wide._spec  # type: ignore[attr-defined]
                tensor.grad = None if gradient is None else gradient.double()
        if self._mode is None:
            self._stay_wide()

    def widen_before_wrapping(self) -> None:
        """DistributedDataParallel, fully_shard and ZeRO build their buffers for the dtypes that they find."""
        before_zero_flattens(self._undo, self._widen_engine)
        replicate = Patch.NEW_DDP.current

        def replicate_wide(
            wrapper: DistributedDataParallel, module: torch.nn.Module, *args: Any, **kwargs: Any
        ) -> None:
            self.widen([*module.parameters(), *module.buffers()])
            replicate(wrapper, module, *args, **kwargs)

        Patch.NEW_DDP.apply(self._undo, replicate_wide)
        if not torch.distributed.is_available():
            return
        shard = Patch.NEW_FSDP_GROUP.current

        def shard_wide(group: Any, parameters: Any, *args: Any, **kwargs: Any) -> None:
            self.widen(parameters)
            shard(group, parameters, *args, **kwargs)

        Patch.NEW_FSDP_GROUP.apply(self._undo, shard_wide)
        for field in (Patch.FSDP_PARAMETER_DTYPE, Patch.FSDP_REDUCE_DTYPE, Patch.FSDP_OUTPUT_DTYPE):
            field.apply(self._undo, property(lambda _: None, lambda *_: None))

    def _widen_engine(self, engine: torch.nn.Module, undo: ExitStack) -> None:
        parts = (each.ds_tensor for each in engine.parameters() if hasattr(each, "ds_tensor"))
        self.widen([*engine.parameters(), *engine.buffers(), *parts])
        make_in_float64(undo)

    def _stay_wide(self) -> None:
        # Nothing overflows now, and the scaler's own kernels want float32.
        Patch.SCALER_ENABLED.apply(self._undo, property(lambda _: False, lambda *_: None))
        check = Patch.RNN_INPUT_CHECK.current

        def check_wide(rnn: Any, input: torch.Tensor, *args: Any) -> None:
            """It refuses a narrow input before any operator could widen that."""
            check(rnn, input.to(rnn.weight_ih_l0.dtype), *args)

        Patch.RNN_INPUT_CHECK.apply(self._undo, check_wide)
        # Between two graphs, Dynamo would compile the mode by itself, once for each operator.
        set_code_exec_strategy(
            _StayWide.__torch_function__.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
        )
        # Dynamo takes a float64 scalar for a Python number, and would drop an update of it in place as an unused input.
        Patch.DROP_UNUSED_NUMBERS.apply(self._undo, lambda _: None)
        own_default = torch.get_default_dtype()
        self._mode = mode = self._undo.enter_context(_StayWide(self._undo, own_default, self.roundings))
        self._undo.callback(setattr, mode, "on", False)  # a thread may outlive the run
        in_other_threads(self._undo, lambda: mode)
        run = Patch.BACKWARD_ENGINE.current

        def run_wide(*args: Any, **kwargs: Any) -> Any:
            with mode:  # a mode is off inside the call of backward, where checkpoints recompute
                return run(*args, **kwargs)

        Patch.BACKWARD_ENGINE.apply(self._undo, run_wide)


def make_in_float64(undo: ExitStack) -> None:
    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float64)


def _is_wide(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(_is_wide(each) for each in value)
    return isinstance(value, torch.Tensor) and value.dtype == torch.float64


def _would_be_cast(value: Any) -> bool:
    """As a teacher's weights are, which are not widened for good."""
    return (
        isinstance(value, torch.nn.Parameter)
        and value.dtype == torch.float32
        and value.device.type in ("cpu", "cuda")
        and torch.is_autocast_enabled(value.device.type)
    )


def _asks_for_floats(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """An array of NumPy's that is narrow stays so, and is then seen to be."""
    if args and not isinstance(args[0], torch.Tensor) and getattr(args[0], "itemsize", 8) < 8:
        return False
    return any(isinstance(each, torch.dtype) and each in (*NARROW, torch.float64) for each in [*args, *kwargs.values()])


def _fused_update(func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """CUDA's kernels read the counts of steps and a scaler's two tensors as float32, whatever they are."""
    if "sgd" not in name:
        args = [*args[:-1], [_narrowed(each) for each in args[-1]]]
    fixed = {key: float(each) if key == "lr" else _narrowed(each) for key, each in kwargs.items()}
    return func(*args, **fixed)


def _write_back(target: Any, wide: Any) -> None:
    for own, result in zip(target, wide, strict=True) if type(target) in (list, tuple) else [(target, wide)]:
        if own is not result:
            (own if own.shape == result.shape else own.resize_(result.shape)).copy_(result)


def _narrowed(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype == torch.float64 else value


class _StayWide(TorchFunctionMode):
    """Where an operator gets a float64 tensor, its other tensors and any dtype that it is asked for follow. While
    float64 is the default, so does each cast and each new tensor.

    torch.compile traces this, so it is kept to plain Python.
    """

    def __init__(self, undo: ExitStack, own_default: torch.dtype, roundings: Roundings) -> None:
        super().__init__()
        self.on = True
        self._roundings = roundings
        self._own_default = own_default
        self._functions = NarrowFunctions(undo, self._off)

    @contextmanager
    def _off(self) -> Iterator[None]:
        on, default, self.on = self.on, torch.get_default_dtype(), False
        torch.set_default_dtype(self._own_default)
        try:
            yield
        finally:
            self.on = on
            torch.set_default_dtype(default)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = f"{getattr(func, '__name__', '')}"  # Dynamo knows the methods only of a string that it has made
        if not self.on or name in ("view", "__get__"):
            return func(*args, **kwargs)
        if name == "data_ptr" and _is_wide(args[0]):
            self._functions.refuse_address()
        if name == "__set__":  # such as the gradient that a loop gives a flat shard
            return func(*(self._widened(list(args)) if _is_wide(args[0]) else args))
        # Another dtype gives other numbers, and the other side may have drawn its data before it was widened.
        if name in ("rand", "randn") and kwargs.get("dtype") is None and "out" not in kwargs:
            drawn = func(*args, **{**kwargs, "dtype": self._own_default, "requires_grad": False})
            drawn = drawn.to(torch.get_default_dtype())
            return drawn.requires_grad_() if kwargs.get("requires_grad") else drawn
        wide = _is_wide([*args, *kwargs.values()]) or any(_would_be_cast(each) for each in args)
        by_default = torch.get_default_dtype() == torch.float64
        if name in CASTS and (wide or by_default):
            return self._widened(args[0]).double()
        if not wide:
            if by_default and name in TAKING_A_DTYPE and _asks_for_floats(args, kwargs):
                made = func(*self._widened(list(args)), **{key: self._widened(each) for key, each in kwargs.items()})
                if made.numel() > 0:  # torch.load points an empty tensor at bytes of the dtype that it has asked for
                    return made
            return func(*args, **kwargs)
        if name.strip("_") in WITHOUT_FLOAT64:
            return func(*[_narrowed(each) for each in args], **{k: _narrowed(v) for k, v in kwargs.items()}).double()
        if name.startswith("_fused_") and name.endswith("_"):
            return _fused_update(func, name, args, kwargs)
        wide_args, wide_kwargs = self._widened(list(args)), {key: self._widened(each) for key, each in kwargs.items()}
        result = func(*wide_args, **wide_kwargs)
        if kwargs.get("out") is not None:
            _write_back(kwargs["out"], wide_kwargs["out"])
            return kwargs["out"]
        if args and (name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))):
            _write_back(args[0], wide_args[0])
            return args[0] if result is wide_args[0] else result
        return result

    def _widened(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)([self._widened(each) for each in value])
        if isinstance(value, torch.Tensor):
            return self._roundings.widened(value) if value.dtype in NARROW else value
        if type(value) is float:
            return self._roundings.constant(value)
        return torch.float64 if isinstance(value, torch.dtype) and value in NARROW else value
