"""What CUDA does differently, re-enacted on a CPU. Most of the claims are those of the tests for a real GPU."""

import copy
import os
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from cuda_support import Loop, header, tf32_in
from pairs import Training
from support import compare, outcome
from test_cuda import DropoutOnAnyDevice, RecurrentOnAnyDevice, check_two_ranks, on_two_ranks, recur
from test_cuda_diff import check_pass, judged
from test_cuda_graphs import GraphsOnAnyDevice
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lockstep
from lockstep._roles.calling import _keep_settings
from lockstep._roles.timing import Timing
from lockstep._torch.sharding import whole

aten = torch.ops.aten
CPU = torch.device("cpu")


def fused_dropout(x, p, train):
    """As in ATen's Dropout.cu, the vector width decides which element gets which number, and the scale is a float."""
    mask = torch.empty_like(x, dtype=torch.bool)
    width = 16 // x.element_size() if mask.stride() == x.stride() else 1
    while x.data_ptr() % (width * x.element_size()) or x.numel() % width:
        width //= 2
    mask.as_strided([x.numel()], [1]).copy_(torch.rand(width, x.numel() // width).T.flatten() < 1 - p)
    return x * mask * (1 / (1 - p)), mask


class TestDropoutOnTheCpu(DropoutOnAnyDevice):
    @pytest.fixture
    def device(self):
        return CPU


class TestFusedDropout(DropoutOnAnyDevice):
    @pytest.fixture
    def device(self, monkeypatch):
        """Only dropout that is neither in place nor by channel takes the fused kernel."""
        monkeypatch.setattr(torch._VF, "dropout", lambda x, p, train: torch.native_dropout(x, p, train)[0])
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("native_dropout", fused_dropout, "CPU")
            yield CPU


class TestRecurrent(RecurrentOnAnyDevice):
    @pytest.fixture
    def device(self, monkeypatch):
        """Recurrent layers go through cuDNN's operator, and so leave its real node in the graph. It draws nothing."""

        def forward(layer, x):
            mode = ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"].index(layer.mode)
            state = x.new_zeros(layer.num_layers, x.shape[1], layer.hidden_size)
            shape = layer.hidden_size, 0, layer.num_layers, False
            return torch._cudnn_rnn(
                x, layer._flat_weights, 4, None, state, state, mode, *shape, layer.dropout, True, False, [], None
            )

        def kernel(x, weights, stride, buffer, state, *rest):
            return x.clone(), state.clone(), state.clone(), torch.empty(0, dtype=torch.uint8), x.new_empty(0)

        def backward_kernel(x, weights, stride, buffer, state, *rest):
            return torch.ones_like(x), state.clone(), state.clone(), [torch.ones_like(each) for each in weights]

        for kind in (nn.LSTM, nn.GRU, nn.RNN):
            monkeypatch.setattr(kind, "forward", forward)
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("_cudnn_rnn", kernel, "CPU")
            library.impl("_cudnn_rnn_backward", backward_kernel, "CPU")
            yield CPU

    def test_the_flag_is_read_where_a_submodule_hides_it(self, tmp_path, device, monkeypatch):
        """Before torch 2.11, importing the module torch.backends.cudnn.rnn replaces the settings of that name."""
        monkeypatch.setattr(torch.backends.cudnn, "rnn", types.ModuleType("rnn"), raising=False)
        with tf32_in("rnn"):
            assert recur(device, tmp_path, nn.GRU(16, 16))["precision"] == "tf32"

    @pytest.mark.parametrize(("allowed", "precision"), [(True, "tf32"), (False, "float32")])
    def test_torch_2_8_has_one_flag_for_cudnn(self, tmp_path, device, monkeypatch, allowed, precision):
        monkeypatch.delattr(torch._C, "_get_fp32_precision_getter", raising=False)
        monkeypatch.setattr(type(torch.backends.cudnn), "allow_tf32", allowed)
        monkeypatch.setattr(torch.backends.cuda, "matmul", types.SimpleNamespace(allow_tf32=False))
        assert recur(device, tmp_path, nn.GRU(16, 16))["precision"] == precision


class Capture(TorchDispatchMode):
    """Notes operators for a replay. They change no tensor meanwhile, and none may wait for the device."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        copies = func is aten._to_copy.default and "device" in kwargs and not kwargs.get("non_blocking")
        if copies or func in (aten._local_scalar_dense.default, aten.equal.default):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if func._schema.is_mutable:
            if torch.Tag.nondeterministic_seeded in func.tags:  # a captured draw still passes through the dispatcher
                func(args[0].clone(), *args[1:], **kwargs)
            self.calls.append((func, args, kwargs, ()))
            return args[0] if func._schema.returns else None
        result = func(*args, **kwargs)
        if func.namespace == "aten" and not func.is_view:
            self.calls.append((func, args, kwargs, result))
        return result


class Graph:
    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, results in self.calls:
            for result, value in zip(tree_leaves(results), tree_leaves(func(*args, **kwargs)), strict=False):
                result.copy_(value)


class TestGraphs(GraphsOnAnyDevice):
    @pytest.fixture
    def device(self, monkeypatch):
        @contextmanager
        def capture(graph):
            with monkeypatch.context() as meanwhile, Capture() as mode:
                meanwhile.setattr(torch.cuda, "is_initialized", lambda: True)
                meanwhile.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
                yield
            graph.calls = mode.calls

        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "graph", capture)
        return CPU

    def test_replayed_passes_can_be_judged(self, tmp_path, device):
        Loop(device).record_replays(tmp_path / "fast")
        Loop(device).record_eagerly(tmp_path / "plain", follow=tmp_path / "fast")
        assert outcome(compare(tmp_path)) == "pass"

    def test_a_capture_is_refused_while_an_ema_waits_to_be_written(self, tmp_path, device):
        loop = Loop(device)
        with pytest.raises(RuntimeError, match="CUDA graph"), loop.record(tmp_path, 1, ema=Loop(device).model):
            loop.step()
            loop.capture(loop.step)
        assert header(tmp_path)["steps"] == 1


class ThreadedReplicas(nn.Module):
    """As DataParallel: each call makes replicas with copies of the weights, and runs them on threads of their own."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def replica_of(self, module, first):
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: self.replica_of(child, first) for name, child in module._modules.items()}
        replica._buffers = dict(module._buffers) if first else copy.deepcopy(module._buffers)
        for name, parameter in module._parameters.items():
            setattr(replica, name, parameter if parameter is None else parameter.clone())
        return replica

    def forward(self, x):
        replicas = [self.replica_of(self.module, first) for first in (True, False)]
        autocast = {"dtype": torch.get_autocast_dtype("cpu"), "enabled": torch.is_autocast_enabled("cpu")}
        with ThreadPoolExecutor(2) as pool:
            return torch.cat(list(pool.map(lambda *part: self.run(autocast, *part), replicas, x.chunk(2))))

    @staticmethod
    def run(autocast, replica, x):
        with torch.autocast("cpu", **autocast):
            return replica(x)


class TestDiff:
    @pytest.mark.parametrize(
        ("shared", "added"),
        [
            ("convolutions", "data-parallel"),
            ("shifted-keys math", "bfloat16 flash"),
            ("pure-bfloat16", "flash"),
            ("lora", "bfloat16 flash"),
        ],
    )
    def test_a_correct_speed_up_passes_with_both_checks(self, shared, added):
        check_pass(judged(CPU, shared, added, replicate=ThreadedReplicas))

    def test_a_bug_on_the_threads_of_replicas_is_located(self):
        result = judged(CPU, "", "bfloat16 data-parallel bug", replicate=ThreadedReplicas)
        assert result["first"]["layer"] == "2.up"

    def test_fused_adam_reads_its_steps_as_float32(self):
        def kernel(keys, *args, **kwargs):
            steps = [each.reshape(1).view(torch.float32)[0] for each in args[5]]
            below = keys & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
            return aten._fused_adamw_.default.redispatch(below, *args[:5], steps, **kwargs)

        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("_fused_adamw_", kernel, "BackendSelect", with_keyset=True)
            check_pass(judged(CPU, "convolutions", "fused channels-last"))

    def test_no_weight_that_a_graph_has_captured_is_rebound(self, monkeypatch):
        def make_graphed(model, _):
            captured = [each.data_ptr() for each in model.parameters()]

            def replay(*_):
                assert [each.data_ptr() for each in model.parameters()] == captured, "the graph reads the old memory"

            model.register_forward_pre_hook(replay)
            return model

        monkeypatch.setattr(torch.cuda, "make_graphed_callables", make_graphed)
        check_pass(judged(CPU, "convolutions", "graphed channels-last"))

    @pytest.fixture
    def graphs(self, monkeypatch):
        """No mode sees into one. It multiplies the gradient of one weight by the factor."""
        fault = {"factor": 1.0}

        def make_graphed(model, _):
            def replay(x, forward=model.forward):
                with torch._C.DisableTorchFunction():
                    return forward(x)

            model.forward = replay
            model.get_submodule("2.up").weight.register_hook(lambda gradient: gradient * fault["factor"])
            return model

        monkeypatch.setattr(torch.cuda, "make_graphed_callables", make_graphed)
        return fault

    def test_a_graph_gets_its_layers_through_a_twin(self, graphs):
        result = lockstep.diff(Training(CPU, []), Training(CPU, ["graphed", "bfloat16"]), 2, False, until=8).to_dict()
        check_pass(result)
        assert result["working_resolution"] < 0.03
        assert judged(CPU, "", "graphed bfloat16 bug")["first"]["layer"] == "2.up"

    def test_what_only_the_graph_does_is_not_passed_on_the_word_of_its_twin(self, graphs):
        graphs["factor"] = 1.05
        result = judged(CPU, "", "graphed bfloat16")
        assert outcome(result) != "pass" or result["working_resolution"] > 0.05


def under_nccl(rank, folder):
    """NCCL's object collectives use the current GPU, which is the first until something sets another."""
    current, used = [0], set()

    class OnOwnGpu(nn.Parameter):
        device = torch.device("cuda", rank)

    def exchange(index):
        before, current[0] = current[0], current[0] if index < 0 else index
        return before

    def collective_device(group=None):
        used.add(current[0])
        return "cpu"

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting", timedelta(seconds=60), 2, rank)
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = exchange
    torch.cuda.get_rng_state = lambda device: torch.get_rng_state()
    dist.distributed_c10d._get_object_coll_device = collective_device
    for name, first in (("gpu", OnOwnGpu), ("offloaded", nn.Parameter)):
        tensors = {"first": first(torch.ones(2)), "second": OnOwnGpu(torch.ones(2))}
        optimizer = torch.optim.SGD(tensors.values(), 0.1)
        with lockstep.record(tensors, optimizer, folder / name, 1, distributed=True):
            (tensors["first"] * tensors["second"]).sum().backward()
            optimizer.step()
    dist.destroy_process_group()
    assert used == {rank}, f"rank {rank} used the GPUs {used}"
    assert current == [0]


class TestRanks:
    def test_each_rank_sends_objects_through_its_own_gpu(self, tmp_path):
        on_two_ranks(under_nccl, (tmp_path,), "fork")

    def test_two_ranks_on_the_cpu(self, tmp_path):
        check_two_ranks(tmp_path, "gloo", [CPU, CPU], "fork")


@pytest.mark.parametrize(("required", "status"), [("0", 77), ("1", 1)])
def test_without_a_gpu_the_real_tests_do_not_pass(required, status):
    command = [sys.executable, "-m", "pytest", "-x", "-p", "no:cacheprovider", Path(__file__).with_name("test_cuda.py")]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "LOCKSTEP_REQUIRE_GPU": required}
    assert subprocess.run(command, env=environment, capture_output=True).returncode == status


def test_timing_waits_for_every_gpu_in_use(monkeypatch):
    waited, timing = [], object.__new__(Timing)
    timing._paused = 0
    stand_ins = {"is_initialized": lambda: True, "device_count": lambda: 3, "memory_reserved": lambda gpu: gpu != 1}
    for name, stand_in in (stand_ins | {"synchronize": lambda gpu=0: waited.append(gpu)}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    with timing._off_the_clock():
        assert waited == [0, 2]


def test_calling_a_function_does_not_initialise_cuda(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_rng_state", asked.append)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *_: None)
    with ExitStack() as undo:
        _keep_settings(undo)
    assert asked == []


def test_an_offloaded_shard_is_gathered_on_the_device_of_its_mesh():
    class Shard:
        device_mesh = types.SimpleNamespace(device_type="meta")

        def __init__(self, device):
            self._local_tensor = torch.ones(2, device=device)

        def to(self, device):
            return Shard(device)

        def full_tensor(self):
            assert self._local_tensor.is_meta, "no backend type associated with device type cpu"
            return self._local_tensor.repeat(2)

    assert whole(Shard("cpu")).shape == (4,)
