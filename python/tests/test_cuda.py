"""The recorder on a real GPU. These tests read the traces themselves, so they do not need the program.

test_cuda_reenacted.py runs the classes that take any device on a CPU.
"""

import json
import os
import time
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep._files import Leader


@pytest.fixture
def device():
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    if os.environ.get("LOCKSTEP_REQUIRE_GPU") == "1":
        pytest.fail("LOCKSTEP_REQUIRE_GPU=1, but torch finds no GPU")
    pytest.skip("needs a GPU")


def header(folder):
    return json.loads((folder / "trace.json").read_text())


def step_of(folder, step):
    return Leader(folder).step(step)


def relative_error(actual, expected):
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return float((actual - expected).abs().sum() / expected.abs().sum())


@contextmanager
def tf32_in(*operators):
    """Of "matmul", "conv" and "rnn". Torch 2.8 has one flag for the last two."""
    if hasattr(torch._C, "_set_fp32_precision_setter"):
        before = {each: torch._C._get_fp32_precision_getter("cuda", each) for each in ("matmul", "conv", "rnn")}
        try:
            for each in before:
                torch._C._set_fp32_precision_setter("cuda", each, "tf32" if each in operators else "ieee")
            yield
        finally:
            for each, precision in before.items():
                torch._C._set_fp32_precision_setter("cuda", each, precision)
    elif operators in ((), ("rnn",)):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=bool(operators)):
            yield
    else:
        pytest.skip("needs torch 2.9")


DROPOUTS = {
    "dense": lambda x: F.dropout(x, 0.3),
    "in-place": lambda x: F.dropout(x, 0.3, inplace=True),
    "strided": lambda x: F.dropout(x[..., ::2], 0.3),
    "strided-in-place": lambda x: F.dropout(x[..., ::2], 0.3, inplace=True),
    "unaligned": lambda x: F.dropout(F.pad(x.flatten(), (1, 0))[1:].view_as(x), 0.3),
    "expanded": lambda x: F.dropout(x[:, :1].expand_as(x), 0.3),
    "channels-last": lambda x: F.dropout(x.contiguous(memory_format=torch.channels_last), 0.3),
    "by-channel": lambda x: F.dropout2d(x, 0.3),
    "by-channel-in-place": lambda x: F.dropout2d(x, 0.3, inplace=True),
    "by-channel-unbatched": lambda x: F.dropout3d(x, 0.3),
}


class Drops(nn.Module):
    """Its output is zero exactly where dropout made it so."""

    def __init__(self, drop, reentrant):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(1, 2, 256).view(4, 4, 16))
        self.drop = drop
        self.reentrant = reentrant

    def block(self, x):
        return self.drop(x).square()

    def forward(self, x):
        if self.reentrant is None:
            return self.block(x * self.weight)
        return checkpoint(lambda weight: self.block(x * weight), self.weight, use_reentrant=self.reentrant)


def drop_twice(device, drop, folder=None, dtype=torch.float32, seed=0, reentrant=None, **options):
    """The output and gradient of a second step, and the numbers that the generator gives next."""
    model = Drops(drop, reentrant).to(device, dtype)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    x = torch.linspace(1, 2, 2048).view(8, 4, 4, 16).to(device, dtype)
    torch.manual_seed(seed)
    with lockstep.record(model, optimizer, folder, 2, **options) if folder else nullcontext():
        for _ in range(2):
            optimizer.zero_grad()
            output = model(x)
            output.mean().backward()
            optimizer.step()
    return output.detach().cpu(), model.weight.grad.cpu(), torch.rand(8, device=device).cpu()


def is_stored_mask(folder, output):
    """Of the second step, which must have drawn once."""
    (mask,) = (values for key, values in step_of(folder, 1).items() if key.startswith("drawn/"))
    return bool((mask == (output != 0)).all())


class DropoutOnAnyDevice:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    @pytest.mark.parametrize("kind", DROPOUTS)
    def test_the_stored_mask_is_the_applied_one_and_recording_changes_no_bit(self, tmp_path, device, kind, dtype):
        recorded = drop_twice(device, DROPOUTS[kind], tmp_path, dtype)
        assert is_stored_mask(tmp_path, recorded[0])
        assert all(map(torch.equal, recorded, drop_twice(device, DROPOUTS[kind], None, dtype)))

    @pytest.mark.parametrize(
        ("dtype", "reentrant"), [(torch.bfloat16, None), (torch.float32, False), (torch.float32, True)], ids=str
    )
    @pytest.mark.parametrize("kind", DROPOUTS)
    def test_a_follower_drops_and_scales_as_the_leader_did(self, tmp_path, device, kind, dtype, reentrant):
        drop, same = DROPOUTS[kind], {"dtype": dtype, "reentrant": reentrant}
        leader = drop_twice(device, drop, tmp_path / "fast", **same)
        follower = drop_twice(device, drop, tmp_path / "plain", seed=1, follow=tmp_path / "fast", **same)
        assert relative_error(follower[0], leader[0]) < 1e-4
        assert relative_error(follower[1], leader[1]) < 1e-4
        assert torch.equal(follower[2], drop_twice(device, drop, seed=1, **same)[2])
        assert "replayed-noise" in header(tmp_path / "plain")["declares"]

    def test_a_default_device_does_not_multiply_the_draws(self, tmp_path, device):
        with device:
            output = drop_twice(device, DROPOUTS["dense"], tmp_path)[0]
        assert is_stored_mask(tmp_path, output)

    def test_dropout_in_inference_mode_is_seen(self, tmp_path, device):
        def frozen(x):
            with torch.inference_mode():
                factors = F.dropout(torch.ones_like(x), 0.3, inplace=True)
            return x * factors.clone()

        output = drop_twice(device, frozen, tmp_path)[0]
        assert is_stored_mask(tmp_path, output)


class Recurrent(nn.Module):
    def __init__(self, layer, checkpointed):
        super().__init__()
        self.first = nn.Linear(16, 16)
        self.layer = layer
        self.checkpointed = checkpointed

    def forward(self, x):
        if self.checkpointed:
            return checkpoint(lambda h: self.layer(h)[0], self.first(x), use_reentrant=True)
        return self.layer(self.first(x))[0]


def recur(device, folder, layer, checkpointed=False):
    """The header after two steps, of which the first comes before the trace and seeds cuDNN's own generator."""
    model = Recurrent(layer, checkpointed).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x = torch.randn(4, 4, 16).to(device, next(layer.parameters()).dtype)
    model.to(x.dtype)
    with lockstep.record(model, optimizer, folder, 1, start=1):
        for _ in range(2):
            model(x).square().mean().cpu().backward()
            optimizer.step()
    return header(folder)


class RecurrentOnAnyDevice:
    @pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
    @pytest.mark.parametrize(("operators", "precision"), [(["rnn"], "tf32"), (["conv"], "float32"), ([], "float32")])
    def test_recurrent_layers_have_their_own_tf32_flag(self, tmp_path, device, kind, operators, precision):
        with tf32_in(*operators):
            assert recur(device, tmp_path, kind(16, 16))["precision"] == precision

    def test_float64_has_no_tf32(self, tmp_path, device):
        with tf32_in("rnn"):
            assert recur(device, tmp_path, nn.GRU(16, 16).double())["precision"] == "float64"

    def test_a_reentrant_checkpoint_does_not_hide_tf32(self, tmp_path, device):
        with tf32_in("rnn"):
            assert recur(device, tmp_path, nn.GRU(16, 16), checkpointed=True)["precision"] == "tf32"

    @pytest.mark.parametrize(("nonlinearity", "smooth"), [("tanh", True), ("relu", False)])
    def test_a_relu_inside_cudnn_is_not_smooth(self, tmp_path, device, nonlinearity, smooth):
        assert ("smooth" in recur(device, tmp_path, nn.RNN(16, 16, nonlinearity=nonlinearity))["declares"]) == smooth

    @pytest.mark.parametrize("dropout", [0.0, 0.5])
    def test_dropout_inside_cudnn_is_noise_that_cannot_be_replayed(self, tmp_path, device, dropout):
        declares = recur(device, tmp_path, nn.GRU(16, 16, 2, dropout=dropout))["declares"]
        assert ("own-noise" in declares) == (dropout > 0)


class Loop:
    """A training whose batch stays at one address, as a graph needs."""

    def __init__(self, device, dropout=0.0, loss_scale=None):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 2)).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, fused=loss_scale is not None)
        self.scaler = torch.amp.GradScaler(device.type, loss_scale or 1.0, enabled=loss_scale is not None)
        self.x = torch.randn(4, 8).to(device)

    def passes(self):
        self.scaler.scale(self.model(self.x).square().mean()).backward()

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def step(self):
        self.optimizer.zero_grad()
        self.passes()
        self.update()

    def warm_up(self):
        """One step on a side stream, as PyTorch asks before a capture."""
        runtime = torch.get_device_module(self.x.device)
        runtime.synchronize()
        with runtime.stream(runtime.Stream()):
            self.step()
        runtime.synchronize()

    def capture(self, work):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.x.mul_(1)  # a capture that is refused at once would be empty, which draws a warning
            work()
        return graph

    def record(self, folder, steps=2, **options):
        return lockstep.record(self.model, self.optimizer, folder, steps, **options)

    def record_replays(self, folder):
        self.warm_up()
        self.optimizer.zero_grad()
        graph = self.capture(self.passes)
        with self.record(folder):
            for _ in range(2):
                graph.replay()
                self.update()

    def record_eagerly(self, folder, **options):
        self.warm_up()
        with self.record(folder, **options):
            for _ in range(2):
                self.step()


class GraphsOnAnyDevice:
    @pytest.mark.parametrize("what", ["forward pass", "loss scaling", "backward pass", "optimizer's step"])
    def test_capturing_a_recorded_step_is_refused(self, tmp_path, device, what):
        loop = Loop(device, loss_scale=4.0)
        loop.warm_up()
        work = {
            "forward pass": loop.passes,
            "loss scaling": lambda: loop.scaler.scale(loop.x.sum()),
            "backward pass": lambda: loop.model[0](loop.x).sum().backward(),
            "optimizer's step": loop.update,
        }[what]
        with pytest.raises(RuntimeError, match=f"{what} .*CUDA graph.*before lockstep.record"), loop.record(tmp_path):
            loop.capture(work)
        loop.record_eagerly(tmp_path, overwrite=True)
        assert header(tmp_path)["steps"] == 2

    def test_a_model_that_captures_its_own_dropout_is_refused(self, tmp_path, device):
        loop = Loop(device)

        def capture(layer, args):
            loop.capture(lambda: F.dropout(loop.x))

        loop.model[0].register_forward_pre_hook(capture)
        with pytest.raises(RuntimeError, match="dropout .*CUDA graph"), loop.record(tmp_path):
            loop.step()

    def test_the_loop_may_capture_a_draw_outside_the_model(self, tmp_path, device):
        loop = Loop(device)
        with loop.record(tmp_path):
            loop.step()
            loop.capture(lambda: torch.empty_like(loop.x).normal_())
            loop.step()
        assert header(tmp_path)["steps"] == 2

    def test_recording_inside_a_capture_is_refused(self, tmp_path, device):
        loop = Loop(device)
        with pytest.raises(RuntimeError, match="CUDA graph"):
            loop.capture(loop.record(tmp_path).__enter__)
        assert not list(tmp_path.iterdir())

    def test_the_loop_may_capture_all_of_a_step_after_the_last_recorded_one(self, tmp_path, device):
        loop, eager = Loop(device, loss_scale=4.0), Loop(device, loss_scale=4.0)
        with loop.record(tmp_path, 1):
            loop.warm_up()
            loop.capture(loop.step).replay()
        eager.step()
        eager.step()
        assert relative_error(loop.model[0].weight.detach(), eager.model[0].weight.detach()) < 1e-5
        assert header(tmp_path)["steps"] == 1

    def test_replayed_passes_give_their_gradients_and_state(self, tmp_path, device):
        with tf32_in():
            Loop(device).record_replays(tmp_path / "fast")
            Loop(device).record_eagerly(tmp_path / "plain", follow=tmp_path / "fast")
        fast, plain = step_of(tmp_path / "fast", 1), step_of(tmp_path / "plain", 1)
        for key in ("grad/0.weight", "param/0.weight"):
            assert relative_error(fast[key], plain[key]) < 1e-5
        said = header(tmp_path / "fast")
        assert (said["precision"], "loss" in said["records"]) == ("float32", False)
        assert "own-noise" not in said["declares"]

    def test_a_replay_declares_the_tf32_that_it_may_hide(self, tmp_path, device):
        with tf32_in("rnn"):
            Loop(device).record_replays(tmp_path)
        assert header(tmp_path)["precision"] == "tf32"

    def test_replayed_passes_with_dropout_are_refused(self, tmp_path, device):
        with pytest.raises(RuntimeError, match="CUDA graph that draws random numbers.*make_graphed_callables"):
            Loop(device, dropout=0.5).record_replays(tmp_path)

    def test_noise_from_a_replay_beside_the_model_is_declared(self, tmp_path, device):
        loop = Loop(device)
        graph = loop.capture(loop.x.normal_)
        with loop.record(tmp_path, 1):
            graph.replay()
            loop.step()
        assert "own-noise" in header(tmp_path)["declares"]

    @pytest.mark.parametrize("start", [0, 1])
    def test_a_replayed_update_is_refused(self, tmp_path, device, start):
        loop = Loop(device)
        loop.warm_up()
        graph = loop.capture(loop.step)
        with pytest.raises(RuntimeError, match=r"CUDA graph.*optimizer.step\(\)"), loop.record(tmp_path, start=start):
            graph.replay()

    def test_an_optimizer_may_replay_a_graph_inside_its_step(self, tmp_path, device):
        class Replaying(torch.optim.Optimizer):
            def step(self):
                graph.replay()

        loop = Loop(device)
        loop.warm_up()
        graph = loop.capture(loop.update)
        loop.optimizer = Replaying(loop.model.parameters(), {})
        with loop.record(tmp_path, 1):
            loop.optimizer.step()
        assert header(tmp_path)["steps"] == 1


def on_rank(rank, folder, backend, devices):
    """It never calls torch.cuda.set_device."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(backend, f"file://{folder}/meeting", timedelta(seconds=60), 2, rank)
    loop = Loop(devices[rank], dropout=0.5)
    loop.model = DistributedDataParallel(loop.model)
    loop.x += rank
    with loop.record(folder / "fast"):
        for _ in range(2):
            loop.step()
    assert devices[rank].type == "cpu" or torch.cuda.current_device() == 0
    dist.destroy_process_group()
    os._exit(0)  # DDP's destructor can deadlock: it holds the GIL, and joins a thread of Gloo's that wants it


def on_two_ranks(work, arguments, start_method):
    ranks = torch.multiprocessing.start_processes(work, arguments, 2, join=False, start_method=start_method)
    deadline = time.monotonic() + 120
    try:
        while not ranks.join(1):
            assert time.monotonic() < deadline, "the ranks hang"
    finally:
        for process in ranks.processes:
            process.kill()


def check_two_ranks(folder, backend, devices, start_method="spawn"):
    on_two_ranks(on_rank, (folder, backend, devices), start_method)
    step = step_of(folder / "fast", 1)
    assert step["piece/replica"].tolist() == [0, 1]
    assert torch.equal(step["input/input"][4:], step["input/input"][:4] + 1)
    assert not [key for key in step if key.startswith("replica/")]


class TestDropout(DropoutOnAnyDevice):
    pass


class TestRecurrent(RecurrentOnAnyDevice):
    pass


class TestGraphs(GraphsOnAnyDevice):
    def test_a_graphed_callable_is_recorded_in_full(self, tmp_path, device):
        graphed = Loop(device)
        torch.cuda.make_graphed_callables(graphed.model, (graphed.x,))
        with graphed.record(tmp_path / "fast"):
            for _ in range(2):
                graphed.step()
        plain = Loop(device)
        with plain.record(tmp_path / "plain"):
            for _ in range(2):
                plain.step()
        for key in ("output/0", "loss", "grad/0.weight", "param/0.weight"):
            assert relative_error(step_of(tmp_path / "fast", 1)[key], step_of(tmp_path / "plain", 1)[key]) < 1e-5


class TestRanks:
    def test_two_ranks_share_one_gpu_over_gloo(self, tmp_path, device):
        check_two_ranks(tmp_path, "gloo", [device, device])

    def test_nccl_needs_no_set_device(self, tmp_path, device):
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        check_two_ranks(tmp_path, "nccl", [device, torch.device("cuda", 1)])
