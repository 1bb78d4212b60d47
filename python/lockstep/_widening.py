"""Runs a training in float64, whatever dtypes its code names."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from ._hooks import replace
from ._sharding import is_sharded

NARROW = (torch.float32, torch.float16, torch.bfloat16)
NARROWING = ("float", "half", "bfloat16")
WITHOUT_FLOAT64 = ("grouped_mm",)  # these run in float32, which the trace's precision then shows


class Widening:
    """Once `widen` is called, all that is computed from a float64 tensor stays in float64."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._mode: _StayWide | None = None

    def widen(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.dtype in NARROW:
                gradient, tensor.grad = tensor.grad, None
                wide: Any = tensor.detach().double()
                tensor.data = wide
                if is_sharded(tensor):
                    tensor._local_tensor, tensor._spec = wide._local_tensor, wide._spec  # type: ignore[attr-defined]
                tensor.grad = None if gradient is None else gradient.double()
        if self._mode is None:
            self._stay_wide()

    def widen_before_wrapping(self) -> None:
        """DistributedDataParallel and fully_shard build their buffers for the dtypes that they find."""
        replicate = DistributedDataParallel.__init__

        def replicate_wide(
            wrapper: DistributedDataParallel, module: torch.nn.Module, *args: Any, **kwargs: Any
        ) -> None:
            self.widen([*module.parameters(), *module.buffers()])
            replicate(wrapper, module, *args, **kwargs)

        replace(self._undo, DistributedDataParallel, "__init__", replicate_wide)
        if not torch.distributed.is_available():
            return
        from torch.distributed.fsdp import MixedPrecisionPolicy
        from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

        shard = FSDPParamGroup.__init__

        def shard_wide(group: FSDPParamGroup, parameters: Any, *args: Any, **kwargs: Any) -> None:
            self.widen(parameters)
            shard(group, parameters, *args, **kwargs)

        replace(self._undo, FSDPParamGroup, "__init__", shard_wide)
        for field in ("param_dtype", "reduce_dtype", "output_dtype"):
            replace(self._undo, MixedPrecisionPolicy, field, property(lambda _: None, lambda *_: None))

    def _stay_wide(self) -> None:
        # Nothing overflows now, and the scaler's own kernels want float32.
        replace(self._undo, torch.amp.GradScaler, "_enabled", property(lambda _: False, lambda *_: None))
        # Between two graphs, Dynamo would compile the mode by itself, once for each operator.
        set_code_exec_strategy(
            _StayWide.__torch_function__.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
        )
        own_default = torch.get_default_dtype()
        self._mode = self._undo.enter_context(_StayWide(own_default))
        run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

        def run_wide(*args: Any, **kwargs: Any) -> Any:
            with _StayWide(own_default):  # a mode is off inside the call of backward, where checkpoints recompute
                return run(*args, **kwargs)

        replace(self._undo, torch.autograd, "_engine_run_backward", run_wide)


def make_in_float64(undo: ExitStack) -> None:
    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float64)


def _is_wide(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(_is_wide(each) for each in value)
    return isinstance(value, torch.Tensor) and value.dtype == torch.float64


def _widened(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_widened(each) for each in value])
    if isinstance(value, torch.Tensor):
        return value.double() if value.dtype in NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in NARROW else value


def _narrowed(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype == torch.float64 else value


class _StayWide(TorchFunctionMode):
    """Where an operator gets a float64 tensor, its other tensors and any dtype that it is asked for follow.

    torch.compile traces this, so it is kept to plain Python.
    """

    def __init__(self, own_default: torch.dtype) -> None:
        super().__init__()
        self._own_default = own_default

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        # Another dtype gives other numbers, and the other side may have drawn its data before it was widened.
        if name in ("rand", "randn") and kwargs.get("dtype") is None and "out" not in kwargs:
            drawn = func(*args, **{**kwargs, "dtype": self._own_default, "requires_grad": False})
            drawn = drawn.to(torch.get_default_dtype())
            return drawn.requires_grad_() if kwargs.get("requires_grad") else drawn
        if name in ("view", "__get__", "__set__") or not _is_wide([*args, *kwargs.values()]):
            return func(*args, **kwargs)
        if name in NARROWING:
            return args[0]
        if name.strip("_") in WITHOUT_FLOAT64:
            return func(*[_narrowed(each) for each in args], **{k: _narrowed(v) for k, v in kwargs.items()}).double()
        if "out" in kwargs:
            return func(*args, **kwargs)
        if name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__")):
            if args and _is_wide(args[0]):
                return func(args[0], *_widened(list(args[1:])), **kwargs)
            return func(*args, **kwargs)
        return func(*_widened(list(args)), **{key: _widened(value) for key, value in kwargs.items()})
