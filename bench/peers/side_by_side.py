"""Races lockstep's modes against Python and a bare LibTorch loop, in turns, and prints a table for each race."""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import models
import torch
import transformer
from timers import Cpp, Timer, in_python, on_ranks

TURN_SECONDS = 0.15
SHORT_TURN_SECONDS = 0.02
PEAK_WORK = 96e6  # operations in a step of `peak`, as in contestants.cpp
KERNEL_WORK = 34  # operations for a member and a sample, counted in modes/kernel/member_step.hpp
RACES = ("ensemble:64", "ensemble:1024", "vgg16", "resnet50", "transformer")
SHARDING_RANKS = 4
HEADING = "| this | ms a step | against | ms a step | times as fast (quartiles) |\n|---|--:|---|--:|---|"


def race(timers: dict[str, Timer], rounds: int) -> dict[str, list[float]]:
    """The seconds of a step, for each contestant in each round."""
    steps = {}
    for name, timer in timers.items():
        timer(3)
        count = 1
        while (seconds := timer(count)) < TURN_SECONDS / 2:
            count *= 2
        steps[name] = max(1, round(count * TURN_SECONDS / seconds))
    times: dict[str, list[float]] = {name: [] for name in timers}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(timers), len(timers)):
            time.sleep(0.25)  # the last contestant's OpenMP threads spin for 0.2 s
            timers[name](1 + steps[name] // 5)
            times[name].append(timers[name](steps[name]) / steps[name])
    return times


def step_by_step(own: Timer, rival: Timer, rounds: int) -> tuple[list[float], list[float]]:
    """For two contestants in one process, which need no pause. Short turns cancel more of the machine's swings."""
    steps = max(1, round(SHORT_TURN_SECONDS / own(1)))
    turns = [(own(steps), rival(steps), rival(steps), own(steps)) for _ in range(rounds)]
    return [(a + d) / (2 * steps) for a, _, _, d in turns], [(b + c) / (2 * steps) for _, b, c, _ in turns]


def spread(values: list[float]) -> str:
    low, median, high = statistics.quantiles(values, method="inclusive")
    return f"{median:.4g} ({low:.4g} to {high:.4g})"


def print_row(own: str, rival: str, ours: list[float], theirs: list[float]) -> None:
    ratios = [other / one for one, other in zip(ours, theirs, strict=True)]
    our_median, their_median = (1000 * statistics.median(times) for times in (ours, theirs))
    print(f"| {own} | {our_median:.4g} | {rival} | {their_median:.4g} | {spread(ratios)} |")


class Meeting:
    """One scenario's contestants. Lockstep's must pass their checks, and Python's must give the reference's loss."""

    def __init__(self, arguments: argparse.Namespace, name: str, trace: Path) -> None:
        self.arguments, self.trace = arguments, trace
        self.scenario, _, members = name.partition(":")
        self.members = int(members or 0)
        self.cpp = Cpp(arguments.build / "lockstep_peers", arguments.size, arguments.device)
        self.lockstep("record", f"{self.scenario}/reference", "--steps", "2", "--out", str(trace))
        self.start = models.Start(trace, arguments.device)
        self.timers = {"reference": self.cpp.timer(f"{self.scenario}/reference", self.members)}
        self.pairs: list[tuple[str, str]] = []

    def lockstep(self, *words: str, size: str = "") -> str:
        flags = ["--size", size or self.arguments.size, "--device", self.arguments.device]
        flags += ["--members", str(self.members)] if self.members else []
        command = [self.arguments.build / "lockstep", *words, *flags]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def enter_mode(self, mode: str, *rivals: str) -> int:
        """Returns its number of replicas."""
        result = json.loads(self.lockstep("check", f"{self.scenario}/{mode}", "--json", "-"))["cases"][0]
        self.timers[mode] = self.cpp.timer(f"{self.scenario}/{mode}", self.members)
        self.pairs += [(mode, rival) for rival in rivals]
        return int(result["settings"]["replicas"])

    def enter_python(self, name: str, step: models.Step) -> None:
        # VGG's dropout draws other masks here.
        tolerance = 0.1 if self.scenario == "vgg16" else 1e-3
        torch.testing.assert_close(step().detach(), self.start.first["loss"], rtol=tolerance, atol=0)
        self.timers[name] = in_python(step, self.arguments.device)

    def enter_all(self) -> None:
        device, full = self.arguments.device, self.arguments.size == "full"
        if self.members:
            for how in ("loop", "vmap", "compile"):
                self.enter_python(f"Python {how}", models.ensemble(self.start, how))
            self.enter_mode("vmap", "Python loop", "Python vmap")
            self.enter_mode("kernel", "Python vmap", "Python compile")
            if device == "cpu":
                self.timers["peak"] = self.cpp.timer("peak", 0)
        else:
            self.enter_python("Python plain", models.classifier(self.scenario, full, self.start))
            self.pairs.append(("reference", "Python plain"))
            ranks = self.enter_mode("ddp", "Python DDP")
            self.timers["Python DDP"] = on_ranks(
                self.trace, partial(models.classifier, self.scenario, full), device, ranks
            )
        if device == "cuda":
            self.enter_mode("cuda-graph", "reference")

    def print_race(self) -> None:
        times = race(self.timers, self.arguments.rounds)
        print(HEADING)
        bare = self.cpp.timer(f"{self.scenario}/bare", self.members)
        bare(3)
        print_row("reference", "bare", *step_by_step(self.timers["reference"], bare, 8 * self.arguments.rounds))
        for own, rival in self.pairs:
            print_row(own, rival, times[own], times[rival])
        if "peak" in times:
            work = KERNEL_WORK * self.members * len(self.start.first["input/x"])
            shares = [
                100 * work / own * peak / PEAK_WORK for own, peak in zip(times["kernel"], times["peak"], strict=True)
            ]
            limit = PEAK_WORK / statistics.median(times["peak"]) / 1e9
            print(f"\nThe kernel reaches {spread(shares)} percent of the {limit:.0f} GFLOP/s of bare multiply-adds.")

    def print_sharding(self) -> None:
        """The check is of the small size, since that of the full one is slow on a CPU."""
        ranks, device = SHARDING_RANKS, self.arguments.device
        self.lockstep("check", "transformer/fsdp", "--replicas", str(ranks), size="small")
        print("| mode | MB that a rank holds | MB at its peak |\n|---|--:|--:|")
        for mode in ("ddp", "fsdp"):
            held, peak = self.cpp.memory(f"transformer/{mode}", ranks)
            print(f"| {mode} | {held / 1e6:.4g} | {peak / 1e6:.4g} |", flush=True)
        rival = partial(transformer.under_fsdp2, self.arguments.size == "full")
        timers = {
            "own": self.cpp.timer("transformer/fsdp", 0, ranks),
            "rival": on_ranks(self.trace, rival, device, ranks),
        }
        times = race(timers, self.arguments.rounds)
        print("\n" + HEADING)
        print_row("fsdp", "Python FSDP2", times["own"], times["rival"])


def main() -> None:
    parser = argparse.ArgumentParser("bench/peers/run", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("races", nargs="*", default=RACES, metavar="RACE", help=f"by default {', '.join(RACES)}")
    parser.add_argument("--size", choices=("small", "full"), default="small")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    for name in arguments.races:
        if name not in RACES and not (name.startswith("ensemble:") and name[9:].isdigit()):
            parser.error(f"there is no race {name}; use ensemble:MEMBERS, vgg16, resnet50 or transformer")
    if arguments.rounds < 2:
        parser.error("--rounds must be 2 or more")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    print(f"PyTorch {torch.__version__} on {arguments.device}, {torch.get_num_threads()} threads")
    for name in arguments.races:
        print(f"\n### {name}\n", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            meeting = Meeting(arguments, name, Path(folder))
            if name == "transformer":
                meeting.print_sharding()
            else:
                meeting.enter_all()
                meeting.print_race()
            meeting.cpp.process.communicate()
            for rank in torch.multiprocessing.active_children():
                rank.kill()


if __name__ == "__main__":
    main()
