"""Runs that stay alive, take turns and hold their tensors. Large trainings do so; these are told to."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pairs
import pytest
import torch
from epochs import Epochs
from forks import as_commands, diff_in_turns
from loops import Apply, mlp, steeper
from sharded import on_two_ranks, train
from support import PROGRAM, outcome, unjudged
from torch import nn

import lockstep

PLAIN = Epochs()


def request():
    return json.loads(os.environ["LOCKSTEP_RUN"])


def in_turns(reference, candidate, steps=4, **options):
    """The result, the number of starts, and whether all the runs that wrote a trace took turns."""
    requests = []
    result = diff_in_turns(reference, candidate, steps, requests=requests, **{"speed": False} | options).to_dict()
    return result, len(requests), all("room" in each for each in requests if each.get("trace") or each.get("windows"))


def at(wanted, work):
    return lambda step, model, optimizer: step == wanted and work(model, optimizer)


def double_a_gradient(model, _):
    next(model.parameters()).grad.mul_(2)


def clip_in_a_hook(model, optimizer):
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 1e-3))


def shift_a_weight(epoch, model):
    next(model.parameters()).detach().add_(0.01)


def with_dropout():
    return nn.Sequential(mlp(), nn.Dropout(0.2), nn.Linear(4, 4))


def steeper_in_16_bits():
    return nn.Sequential(mlp(), Apply(lambda x: steeper(x, 1.2) if x.element_size() == 2 else x), nn.Linear(4, 4))


def words(text):
    return pairs.Training(torch.device("cpu"), text.split())


def changed(shared, **changes):
    return replace(PLAIN, **shared), replace(PLAIN, **shared | changes)


AVERAGED = {"decay": lambda step: 0.9}
PAIRS = {
    "the same": (changed({}), "pass"),
    "micro-batches with dropout": (changed({"model": with_dropout}, parts=2), "pass"),
    "float16 that skips steps": (changed({}, autocast=torch.float16), "pass"),
    "weights of 16 bits": (changed({"weights": torch.bfloat16}, parts=2), "pass"),
    "frozen layers": (changed({"trained": range(2)}, autocast=torch.bfloat16), "pass"),
    "a hook that clips from step 2 on": (changed({"before_update": at(2, clip_in_a_hook)}), "pass"),
    "an average": (changed(AVERAGED, autocast=torch.bfloat16), "pass"),
    "attention": ((words("lora"), words("lora bfloat16 flash")), "pass"),
    "an early end": (changed({"samples": 48, "epochs": 1}, parts=2), "pass"),
    "an early end with an average": (changed({"samples": 48, "epochs": 1} | AVERAGED, parts=2), "pass"),
    "a shorter candidate": (changed({"samples": 32}, epochs=1), "inconclusive: The candidate takes 2 steps"),
    "a shorter reference": (changed({"samples": 32}, epochs=1)[::-1], "inconclusive: The candidate takes 4 steps"),
    "a late gradient": (changed({}, before_update=at(2, double_a_gradient)), "gradient-"),
    "a late gradient in 16 bits": (
        changed({}, autocast=torch.bfloat16, before_update=at(3, double_a_gradient)),
        "gradient-",
    ),
    "a layer in 16 bits": (changed({"model": steeper_in_16_bits}, autocast=torch.bfloat16), "gradient-"),
    "a wrong average": (changed(AVERAGED, decay=lambda step: 0.9 if step < 2 else 0.8), "stale-state at step 2"),
    "a change between the steps": (changed({"samples": 32}, after_epoch=shift_a_weight), "stale-state at step 2"),
    "a crash": (changed({}, before_update=at(2, lambda *_: 1 / 0)), "error: the candidate ended with status 1"),
    "a crash a step ahead": (changed(AVERAGED, before_update=at(2, lambda *_: 1 / 0)), "error: the candidate ended"),
    "a crash of the reference": (
        changed({}, before_update=at(2, lambda *_: 1 / 0))[::-1],
        "error: the reference ended",
    ),
    "two ranks": ((partial(train, "plain"), partial(on_two_ranks, "ddp")), "pass"),
    "two ranks that sum": ((partial(train, "plain"), partial(on_two_ranks, "ddp-summed")), "gradient-scale at step 0"),
    "two ranks that follow": ((partial(on_two_ranks, "ddp"), partial(on_two_ranks, "ddp")), "pass"),
}


def essence(result):
    first = result.get("first", {})
    facts = [result["verdict"], result.get("cause", {}).get("id"), *map(first.get, ("step", "tensor", "layer"))]
    passed = [result.get(name) for name in ("judged_steps", "unjudged", "warnings")] if "resolution" in result else []
    return facts + passed


@pytest.mark.parametrize("name", PAIRS)
def test_the_verdict_is_that_of_the_store(name):
    pair, expected = PAIRS[name]
    stored = lockstep.diff(*pair, 4, speed=False).to_dict()
    held, _, took_turns = in_turns(*pair)
    assert outcome(held).startswith(expected)
    assert took_turns
    assert essence(held) == essence(stored)
    assert held.get("working_resolution") == pytest.approx(stored.get("working_resolution"), rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"parts": 2}, "pass"),
        ({"autocast": torch.bfloat16}, "pass"),
        ({"before_update": lambda step, model, _: step > 14 and double_a_gradient(model, _)}, "gradient-"),
    ],
)
def test_later_steps(changes, expected):
    pair = changed(AVERAGED, **changes)
    held, _, took_turns = in_turns(*pair, 3, until=40)
    assert outcome(held).startswith(expected)
    assert took_turns
    assert essence(held) == essence(lockstep.diff(*pair, 3, speed=False, until=40).to_dict())


def test_each_run_starts_once_and_is_timed_beside_the_other():
    result, starts, _ = in_turns(words(""), words("fused"), speed=True)
    assert [check["name"] for check in result["checks"]] == ["logic", "traces"]
    assert starts == 6
    assert result["speed"]["repetitions"] > 4


def test_a_small_training_takes_no_turns_and_a_bad_limit_is_refused():
    assert not in_turns(PLAIN, PLAIN, hold_from=10**6)[2]
    assert "LOCKSTEP_HOLD_FROM is 'much'" in in_turns(PLAIN, PLAIN, hold_from="much")[0]["reason"]


def test_a_run_that_changes_its_format_is_judged_from_the_store():
    def narrows(step, model, _):
        torch.set_autocast_enabled("cpu", False)
        model.forward = torch.autocast("cpu", torch.bfloat16, enabled=step >= 1)(partial(type(model).forward, model))

    pair = changed({}, before_update=narrows)
    result, _, took_turns = in_turns(*pair)
    assert not took_turns
    assert essence(result) == essence(lockstep.diff(*pair, 4, speed=False).to_dict())


def exclusive(refuse):
    def training():
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0lockstep-test-{os.environ['LOCKSTEP_FILES']}"[-100:].rjust(101, "\0"))
        except OSError:
            return refuse(claim)
        return PLAIN()

    return training


def refuse_at_once(claim):
    raise OSError("address already in use")


def run_out_of_memory_later(claim):
    def allocate(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    replace(PLAIN, before_update=at(1, allocate))()


def be_killed_later(claim):
    replace(PLAIN, before_update=at(1, lambda *_: os.kill(os.getpid(), signal.SIGKILL)))()


@pytest.mark.parametrize(
    "refuse",
    [
        refuse_at_once,
        run_out_of_memory_later,
        be_killed_later,
        pytest.param(lambda _: time.sleep(1000), marks=pytest.mark.slow),
    ],
)
def test_a_pair_that_fits_only_one_side_at_a_time(refuse):
    result, _, took_turns = in_turns(exclusive(refuse), exclusive(refuse))
    assert (outcome(result), took_turns) == ("pass", False)


def test_only_the_check_that_does_not_fit_uses_the_store():
    def training():
        (exclusive(run_out_of_memory_later) if request()["float64"] else PLAIN)()

    requests = []
    assert diff_in_turns(training, training, 3, speed=False, requests=requests).to_dict()["verdict"] == "identical"
    assert [(each["float64"], "room" in each) for each in requests] == [(False, True)] * 2 + [(True, True)] * 2 + [
        (True, False)
    ] * 2


def test_float64_that_does_not_fit_at_all_is_an_error_with_a_way_out():
    def training():
        run_out_of_memory_later(None) if request()["float64"] else PLAIN()

    assert "add --no-logic" in in_turns(training, training)[0]["reason"]
    result, starts, _ = in_turns(training, training, logic=False)
    assert (outcome(result), unjudged(result, "check"), starts) == ("pass", ["the logic"], 2)


def test_two_sides_under_torchrun_ask_for_one_port(tmp_path, monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = tmp_path / "train.py"
    script.write_text("import torch, sharded\ntorch.distributed.init_process_group('gloo')\nsharded.train('ddp')\n")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    for name, value in {
        "LOCKSTEP_HOLD_FROM": 0,
        "PYTHONPATH": Path(__file__).parent,
        "GLOO_SOCKET_IFNAME": "lo",
    }.items():
        monkeypatch.setenv(name, str(value))
    command = shlex.join([*torchrun, "--nproc-per-node=2", str(script)])
    assert outcome(lockstep.diff(command, command, 2, speed=False).to_dict()) == "pass"


def files_in(folder):
    return {str(file.relative_to(folder)): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def keeping_files(folder, also=lambda step: None):
    """It fails unless it finds the user's files at the start, and then only its own."""

    def training():
        assert files_in(folder) == {"log": b"earlier\n", "stale": b""}
        own = str(os.getpid())
        (folder / "stale").unlink()
        (folder / "out").mkdir()
        os.chdir(folder / "out")
        with (folder / "log").open("a", buffering=1) as log:

            def save(step, *_):
                print(own, file=log)
                Path(f"checkpoint-{step}").write_text(own)
                saved = {f"out/checkpoint-{each}": own.encode() for each in range(step + 1)}
                assert files_in(folder) == saved | {
                    "out": False,
                    "log": ("earlier\n" + f"{own}\n" * (step + 1)).encode(),
                }
                also(step)

            replace(PLAIN, before_update=save)()

    return training


@pytest.fixture
def work(tmp_path):
    """A folder of the user's, which must end as it began."""
    folder = tmp_path / "work"
    folder.mkdir()
    (folder / "log").write_text("earlier\n")
    (folder / "stale").touch()
    before = files_in(folder)
    yield folder
    assert files_in(folder) == before


def test_each_run_sees_only_its_own_files(work):
    result, _, took_turns = in_turns(keeping_files(work), keeping_files(work), speed=True)
    assert (outcome(result), took_turns) == ("pass", True)


class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.load(f"shard-{index}.pt")


def write_shards(wrong):
    torch.manual_seed(0)
    for index in range(len(Shards())):
        torch.save((x := torch.randn(16, 8), x[:, :4] * (-1 if index == wrong else 1)), f"shard-{index}.pt")


def with_helpers(wrong):
    """A worker reads what the script has written, and a thread saves checkpoints."""

    def save():
        time.sleep(0.01)
        torch.save(torch.ones(1), "next.pt")
        time.sleep(0.01)
        os.replace("next.pt", "last.pt")

    write_shards(wrong)
    model, pool = mlp(), ThreadPoolExecutor(1)
    optimizer, saving = torch.optim.AdamW(model.parameters(), 1e-2), pool.submit(save)
    for x, y in torch.utils.data.DataLoader(Shards(), None, num_workers=1):
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        saving.result()
        saving = pool.submit(save)
        optimizer.step()


@pytest.mark.parametrize(("wrong", "expected"), [(None, "pass"), (2, "forward-differs at step 2")])
def test_the_helpers_of_a_waiting_run_do_not_see_the_files_of_another(tmp_path, monkeypatch, wrong, expected):
    monkeypatch.chdir(tmp_path)
    write_shards(None)
    result, _, took_turns = in_turns(partial(with_helpers, None), partial(with_helpers, wrong), speed=True)
    assert (outcome(result), took_turns) == (expected, True)


@pytest.mark.parametrize("victim", ["lockstep", "the leader", "the follower"])
@pytest.mark.parametrize(("float64", "step"), [(False, 0), (False, 2), (True, 1)])
def test_a_kill_leaves_no_process_and_no_file(tmp_path, work, victim, float64, step):
    scratch, (heard, said) = tmp_path / "scratch", os.pipe()
    scratch.mkdir()

    def stall(now):
        os.write(said, f"{os.getpid()} ".encode())
        if (request()["float64"], now) == (float64, step) and "follow" in request() and "room" in request():
            os.write(said, b"\n")
            time.sleep(1000)

    with as_commands(keeping_files(work, stall)) as (command,):
        environment = os.environ | {"TMPDIR": str(scratch), "LOCKSTEP_HOLD_FROM": "0"}
        arguments = [PROGRAM, "diff", command, command, "--steps=3", "--no-speed"]
        with subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as program:
            *_, leader, follower = dict.fromkeys(map(int, os.fdopen(heard, closefd=False).readline().split()))
            os.kill({"lockstep": program.pid, "the leader": leader, "the follower": follower}[victim], signal.SIGKILL)
            output = program.communicate()[0]
    assert victim == "lockstep" or b"1 identical" in output
    while any(Path("/proc", str(each)).exists() for each in (leader, follower)):
        time.sleep(0.01)
    assert not list(scratch.glob("lockstep*"))
