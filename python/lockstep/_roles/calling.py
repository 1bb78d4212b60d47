"""Runs a function as one run of a diff, and puts back what it or the recorder changes in this process."""

import json
import os
import random
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from .._link.file_guard import guard_python_writers
from .._link.request import Finished, Request
from .._torch.tf32 import keep_tf32
from .runner import Runner
from .shared_objects import SharedObjects


def call(function: Callable[[], object], variables: dict[str, str], shared: SharedObjects) -> str:
    """Returns the traceback, if it fails."""
    # Processes that the function starts are recorded too. Nobody will kill those, so they must not wait for it.
    request = json.loads(variables["LOCKSTEP_RUN"]) | {"done": None}
    variables = variables | {"LOCKSTEP_RUN": json.dumps(request)}
    guard_python_writers()
    try:
        with ExitStack() as undo:
            shared.keep_new()
            undo.callback(shared.put_back)
            undo.enter_context(mock.patch.dict(os.environ, variables))
            _keep_settings(undo)
            runner = undo.enter_context(Runner(Request.parse(request, in_process=True)))
            try:
                function()
            except SystemExit as leaving:
                if leaving.code not in (0, None):
                    raise
            runner.end()
    except Finished:
        pass
    except (Exception, SystemExit):
        return traceback.format_exc()
    return ""


def _keep_settings(undo: ExitStack) -> None:
    """Every call starts from the same generators, so that even a function which sets no seed repeats."""
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    # Reading a GPU's generator would initialise CUDA, after which the function could fork no ranks.
    if not torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(torch.initial_seed())
        undo.callback(torch.cuda.manual_seed_all, torch.initial_seed())
    undo.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)))
    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    for device in ("cpu", "cuda"):
        undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
        undo.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
    keep_tf32(undo)
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled(), warn_only=warn_only)
    for flag in ("enabled", "benchmark", "deterministic"):
        undo.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        enabled = getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")()
        undo.callback(getattr(torch.backends.cuda, f"enable_{kernel}_sdp"), enabled)
    undo.callback(_leave_modes, torch._C._len_torch_function_stack())
    if dist.is_available() and not dist.is_initialized():
        undo.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
    # Code that was compiled for one run's hooks and dtypes would count against the next run's limit of recompilations.
    undo.callback(torch.compiler.reset)
    torch.compiler.reset()


def _leave_modes(depth: int) -> None:
    while torch._C._len_torch_function_stack() > depth:
        torch._C._pop_torch_function_stack()
