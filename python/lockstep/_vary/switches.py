"""Switches PyTorch's own speed-ups off, in a script that has no flag for that. harness/core/diff/switches.cpp asks."""

import functools
import sys
import warnings
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._torch.cuda_graphs import without_graphed_callables
from .._torch.hooks import outside_graphs
from .._torch.patches import Patch
from .._torch.tf32 import allows_tf32

GRAPHLESS: dict[Any, str] = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class Switches:
    def __init__(self, undo: ExitStack, off: Collection[str], lowered: bool) -> None:
        """A run that is `lowered` to its leader's format needs the script's autocast for that."""
        self.used: set[str] = set()  # those that the script would have had on
        self._undo = undo
        self._off = off
        if "compile" in off or "cuda-graphs" in off:
            self._hear_of_compiling()
        if "cuda-graphs" in off:
            without_graphed_callables(undo, lambda: self.used.add("cuda-graphs"))
        if "attention" in off:
            self._attend_plainly()
        for patch in (Patch.NEW_ADAM, Patch.NEW_SGD, Patch.NEW_ADAGRAD) if "fused-optimizer" in off else ():
            self._update_plainly(patch)
        if "cudnn" in off or "tf32" in off:
            self._set_flags_after_the_script()
        if "autocast" in off:
            Patch.SCALER_ENABLED.apply(undo, property(lambda _: False, lambda *_: None))
            if not lowered:
                self._cast_nothing()

    @property
    def has_dropped_graphs(self) -> bool:
        return "cuda-graphs" in self.used

    def _hear_of_compiling(self) -> None:
        """The wrappers stay, since a script may reach through them. Dynamo is imported only if the script does so."""
        compile_ = Patch.COMPILE.current
        stay_eager = functools.cache(lambda: self._undo.enter_context(torch.compiler.set_stance("force_eager")))

        @functools.wraps(compile_)
        def compile_plainly(*args: Any, **kwargs: Any) -> Any:
            mode, options = kwargs.get("mode"), dict(kwargs.get("options") or {})
            if "cuda-graphs" in self._off and (mode in GRAPHLESS or options.pop("triton.cudagraphs", False)):
                self.used.update(["cuda-graphs"] * torch.cuda.is_available())
                kwargs |= {"mode": GRAPHLESS.get(mode), "options": options or None}
            # Torch's own operators, such as FlexAttention, compile themselves with a backend that is no name.
            # `Module.compile` only passes on the script's call.
            caller = sys._getframe(1).f_globals.get("__name__", "")
            is_operator = caller.startswith("torch.") and caller != torch.nn.Module.__module__
            is_torchs = is_operator and not isinstance(kwargs.get("backend", ""), str)
            if "compile" in self._off and not kwargs.get("disable") and not is_torchs:
                self.used.add("compile")
                stay_eager()
            return compile_(*args, **kwargs)

        Patch.COMPILE.apply(self._undo, compile_plainly)
        if "compile" in self._off and "torch._dynamo" in sys.modules:  # a function's caller may have compiled already
            stay_eager()

    def _attend_plainly(self) -> None:
        real = Patch.ATTENTION.current

        def attention(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                self.used.add("attention")
            with sdpa_kernel(SDPBackend.MATH):
                return real(*args, **kwargs)

        if "compile" not in self._off:  # Dynamo looks torch's functions up by name once, and must find the real ones
            torch._dynamo.trace_rules.get_torch_obj_rule_map()
        Patch.ATTENTION.apply(self._undo, attention)

    def _update_plainly(self, patch: Patch) -> None:
        make = patch.current

        @functools.wraps(make)
        def make_plain(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
            make(optimizer, *args, **kwargs | {"fused": None, "foreach": False})
            groups = optimizer.param_groups
            on_gpu = kwargs.get("foreach") is None and any(each.is_cuda for group in groups for each in group["params"])
            if on_gpu or any(each.get("fused") or each.get("foreach") for each in [kwargs, *groups]):
                self.used.add("fused-optimizer")
            for group in groups:
                group.update(fused=None, foreach=False)

        patch.apply(self._undo, make_plain)

    def _set_flags_after_the_script(self) -> None:
        """That is at the first call of a module, and at the first after each new optimizer."""
        armed = self._undo.enter_context(ExitStack())
        make = Patch.NEW_OPTIMIZER.current
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")

        def set_flags(module: torch.nn.Module, _: Any) -> None:
            armed.close()
            self._set_flags(module)

        def arm() -> None:
            armed.close()
            armed.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(outside_graphs(set_flags)))

        @functools.wraps(make)
        def make_and_arm(*args: Any, **kwargs: Any) -> None:
            make(*args, **kwargs)
            arm()

        Patch.NEW_OPTIMIZER.apply(self._undo, make_and_arm)
        arm()

    def _set_flags(self, model: torch.nn.Module) -> None:
        on_gpu = any(each.is_cuda for each in model.parameters())
        kinds = torch.nn.modules.conv._ConvNd, torch.nn.RNNBase
        uses_cudnn = (
            on_gpu and torch.backends.cudnn.enabled and any(isinstance(each, kinds) for each in model.modules())
        )
        if "tf32" in self._off:
            self.used.update(["tf32"] * (on_gpu and (allows_tf32("matmul") or (uses_cudnn and allows_tf32("conv")))))
            torch.set_float32_matmul_precision("highest")
            torch.backends.cudnn.allow_tf32 = False
        if "cudnn" in self._off:
            self.used.update(["cudnn"] * uses_cudnn)
            torch.backends.cudnn.enabled = False

    def _cast_nothing(self) -> None:
        make = Patch.NEW_AUTOCAST.current

        @functools.wraps(make)
        def make_disabled(
            autocast: Any, device_type: str, dtype: Any = None, enabled: bool = True, *rest: Any, **more: Any
        ) -> None:
            if enabled and dtype != torch.float32 and not torch.compiler.is_compiling():
                self.used.add("autocast")
            make(autocast, device_type, dtype, False, *rest, **more)

        Patch.NEW_AUTOCAST.apply(self._undo, make_disabled)
