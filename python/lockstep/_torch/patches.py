"""Every function and attribute of torch that lockstep replaces. Each patch is undone when its ExitStack closes.

python/tests/check_torch.py holds this table, and each private name that the package uses, to a release of torch.
"""

import pkgutil
from contextlib import ExitStack
from enum import Enum
from typing import Any

_FSDP_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup"
_FSDP_POLICY = "torch.distributed.fsdp:MixedPrecisionPolicy"

_INDUCTOR_CODE = "torch._inductor.output_code:CompiledFxGraph"


class Patch(Enum):
    """The owner, the name, and the first parameters, as far as a stand-in takes them by their place."""

    # To find the training.
    NEW_OPTIMIZER = "torch.optim:Optimizer", "__init__", "self"
    MODULE_CALL = "torch.nn:Module", "__call__", "self"
    COMPILE = "torch", "compile", "model"
    VMAP_INPUTS = "torch._functorch.vmap", "_process_batched_inputs"
    FUNCTIONAL_CALL = "torch.nn.utils.stateless", "_functional_call"

    # To watch its steps.
    BACKWARD = "torch.autograd", "backward", "tensors"
    BACKWARD_ENGINE = "torch.autograd", "_engine_run_backward"
    SCALE_LOSS = "torch.amp:GradScaler", "scale", "self", "outputs"
    SCALED_STEP = "torch.amp:GradScaler", "step", "self", "optimizer"
    CLIP = "torch.nn.utils", "clip_grads_with_norm_", "parameters", "max_norm", "total_norm"
    CLIP_WITHIN = "torch.nn.utils.clip_grad", "_clip_grads_with_norm_", "parameters", "max_norm", "total_norm"
    ATTENTION = "torch.nn.functional", "scaled_dot_product_attention"
    ENTER_AUTOCAST = "torch.amp:autocast", "__enter__", "self"
    GRAPH_CAPTURE = "torch.cuda:CUDAGraph", "capture_begin"
    GRAPH_REPLAY = "torch.cuda:CUDAGraph", "replay", "self"
    FUNCTION_APPLY = "torch.autograd:Function", "apply"
    NEW_INDUCTOR_CODE = _INDUCTOR_CODE, "__init__", "self", "current_callable", "graph", "gm"
    INDUCTOR_CODE_CALL = _INDUCTOR_CODE, "__call__", "self", "inputs"

    # To run it in another format.
    GRAPHED_CALLABLES = "torch.cuda", "make_graphed_callables", "callables"
    GRAPHED_CALLABLES_WITHIN = "torch.cuda.graphs", "make_graphed_callables", "callables"
    NEW_DDP = "torch.nn.parallel:DistributedDataParallel", "__init__", "self", "module"
    NEW_FSDP_GROUP = _FSDP_GROUP, "__init__", "self", "params"
    FSDP_PARAMETER_DTYPE = _FSDP_POLICY, "param_dtype"
    FSDP_REDUCE_DTYPE = _FSDP_POLICY, "reduce_dtype"
    FSDP_OUTPUT_DTYPE = _FSDP_POLICY, "output_dtype"
    SCALER_ENABLED = "torch.amp:GradScaler", "_enabled"
    RNN_INPUT_CHECK = "torch.nn:RNNBase", "check_input", "self", "input"
    DROP_UNUSED_NUMBERS = "torch._dynamo.output_graph:OutputGraph", "remove_tensorify_specialized_graphargs", "self"
    SCRIPT_FUNCTION_CALL = "torch._C:ScriptFunction", "__call__"
    SCRIPT_METHOD_CALL = "torch._C:ScriptMethod", "__call__"

    # To switch its speed-ups off.
    NEW_ADAM = "torch.optim:Adam", "__init__", "self"
    NEW_SGD = "torch.optim:SGD", "__init__", "self"
    NEW_ADAGRAD = "torch.optim:Adagrad", "__init__", "self"
    NEW_AUTOCAST = "torch.amp:autocast", "__init__", "self", "device_type", "dtype", "enabled"

    # To guard the user's files.
    FILE_WRITER = "torch._C:PyTorchFileWriter", "__init__"
    SCRIPT_SAVE = "torch.jit._script:RecursiveScriptModule", "save", "self", "f"

    @property
    def target(self) -> tuple[Any, str]:
        return pkgutil.resolve_name(self.value[0]), self.value[1]

    @property
    def current(self) -> Any:
        """What stands there now, which a stand-in goes on to call."""
        return getattr(*self.target)

    def apply(self, undo: ExitStack, stand_in: object) -> None:
        replace(undo, *self.target, stand_in)


def replace(undo: ExitStack, owner: object, name: str, stand_in: object) -> None:
    """For what is not torch's own, such as one of the user's layers."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, stand_in)
