"""The recorder on a real GPU. These tests read the traces themselves, so they do not need the program.

test_cuda_reenacted.py runs the classes that take any device on a CPU.
"""

import os
import time
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cuda_support import Loop, header, relative_error, step_of, tf32_in
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import lockstep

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


class TestRanks:
    def test_two_ranks_share_one_gpu_over_gloo(self, tmp_path, device):
        check_two_ranks(tmp_path, "gloo", [device, device])

    def test_nccl_needs_no_set_device(self, tmp_path, device):
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        check_two_ranks(tmp_path, "nccl", [device, torch.device("cuda", 1)])
