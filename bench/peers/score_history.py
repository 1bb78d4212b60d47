"""Scores `lockstep history`, Apache Otava and asv on the same simulated histories.

pip install apache-otava asv; score_history.py PROGRAM [SERIES]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

from asv import step_detect
from otava.series import Metric, Series

NIGHTS = 100
Rates = list[float]


def simulate(generator: random.Random, nights: int, change: int | None) -> Rates:
    """2% noise, one night in 30 slower by 20 to 60%, and from `change` on 5% slower."""
    rates = [1000 * generator.gauss(1, 0.02) * (0.95 if change and night >= change else 1) for night in range(nights)]
    return [rate * generator.uniform(0.4, 0.8) if generator.random() < 1 / 30 else rate for rate in rates]


def correlated(generator: random.Random) -> Rates:
    """3% noise that correlates by 0.8 from night to night."""
    offsets = [generator.gauss(0, 0.03)]
    while len(offsets) < NIGHTS:
        offsets.append(0.8 * offsets[-1] + generator.gauss(0, 0.6 * 0.03))
    return [1000 * (1 + offset) for offset in offsets]


def two_speeds(stays: float, generator: random.Random) -> Rates:
    """2% noise about two speeds 15% apart. `stays` is the chance that a night has the speed of the last."""
    slow = [generator.random() < 0.5]
    while len(slow) < NIGHTS:
        slow.append(slow[-1] == (generator.random() < stays))
    return [(850 if one else 1000) * generator.gauss(1, 0.02) for one in slow]


def both_noises(generator: random.Random) -> Rates:
    return [rate * generator.choice([1, 0.85]) for rate in correlated(generator)]


def by_lockstep(program: str, histories: list[Rates], alarms_only: bool = False) -> tuple[list[list[int]], float]:
    """The nights of the slowdowns in each history, and the seconds that the program took."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "history.csv")
        with file.open("w") as text:
            print("time,commit,name,machine,samples_per_second", file=text)
            for name, rates in enumerate(histories):
                for night, rate in enumerate(rates):
                    day = datetime(2026, 1, 1) + timedelta(night - len(rates))  # so that none has stopped
                    print(f"{day:%FT%TZ},c{night},{name},m,{rate:.2f}", file=text)
        began = time.perf_counter()
        output = subprocess.run([program, "history", file, "--json", "-"], stdout=subprocess.PIPE).stdout
        seconds = time.perf_counter() - began
    found: list[list[int]] = [[] for _ in histories]
    for change in json.loads(output)["changes"]:
        if change["alarms"] if alarms_only else change["ratio"] < 1:
            found[int(change["name"])].append(int(change["commit"][1:]))
    return found, seconds


def by_otava(rates: Rates) -> list[int]:
    series = Series("s", None, list(range(len(rates))), {"rate": Metric(1, 1.0)}, {"rate": rates}, {})
    return [point.index for point in series.analyze().change_points["rate"] if point.forward_change_percent() < 0]


def by_asv(rates: Rates) -> list[int]:
    """Its steps, without the threshold of 5% that its regressions have, which would drop half of these."""
    steps = step_detect.detect_steps([1 / rate for rate in rates])
    return [after[0] for before, after in zip(steps, steps[1:], strict=False) if after[2] > before[2]]


def red_by(tool: Callable[[Rates], list[int]], looks: list[Rates]) -> list[bool]:
    """Whether a slowdown began in the last 14 nights of each look."""
    return [any(night + 14 >= len(rates) for night in tool(rates)) for rates in looks]


def print_lasting_noise(program: str, count: int) -> None:
    noises: dict[str, Callable[[random.Random], Rates]] = {
        "3% that correlates by 0.8": correlated,
        "two speeds, drawn each night": partial(two_speeds, 0.5),
        "both at once": both_noises,
        "two speeds, in spells of 3 nights": partial(two_speeds, 2 / 3),
        "two speeds, in spells of 10 nights": partial(two_speeds, 0.9),
    }
    tools: list[Callable[[list[Rates]], list[bool]]] = [
        lambda looks: list(map(bool, by_lockstep(program, looks, alarms_only=True)[0])),
        partial(red_by, by_asv),
        partial(red_by, by_otava),
    ]
    print("\nFlat nights that are red; slowdowns of 30% that are red within eight nights:\n")
    print("| noise | lockstep | asv | Apache Otava |\n|---|--:|--:|--:|")
    for name, noise in noises.items():
        generator = random.Random(1)
        flat = [noise(generator) for _ in range(count)]
        looks = [rates[:nights] for rates in flat for nights in range(10, NIGHTS + 1, 5)]
        slowed = []
        for rates in flat:
            change = generator.randint(10, NIGHTS - 10)
            slowed += [rates[:change] + [0.7 * rate for rate in rates[change : change + n]] for n in range(1, 9)]
        cells = []
        for tool in tools:
            red = tool(slowed)
            caught = sum(any(red[first : first + 8]) for first in range(0, len(red), 8))
            cells.append(f"{sum(tool(looks)) / len(looks):.1%}; {caught / count:.0%}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main(program: str, count: int) -> None:
    generator = random.Random(1)
    changes = [generator.randint(10, NIGHTS - 10) for _ in range(count)]
    histories = [simulate(generator, NIGHTS, change) for change in [*changes, *[None] * count]]
    tools: dict[str, Callable[[], list[list[int]]]] = {
        "lockstep": lambda: by_lockstep(program, histories)[0],
        "asv": lambda: [by_asv(rates) for rates in histories],
        "Apache Otava": lambda: [by_otava(rates) for rates in histories],
    }
    print("| tool | slowdowns placed within two nights | flat histories with a slowdown |\n|---|--:|--:|")
    for name, tool in tools.items():
        found = tool()
        placed = sum(any(abs(night - true) <= 2 for night in own) for true, own in zip(changes, found, strict=False))
        print(f"| {name} | {placed / count:.1%} | {sum(map(bool, found[count:])) / count:.1%} |", flush=True)

    print_lasting_noise(program, count // 10)

    # A nightly job looks at each history anew every night.
    nightly = [rates[:nights] for rates in histories[count : count + 200] for nights in range(1, NIGHTS + 1)]
    alarms = sum(map(bool, by_lockstep(program, nightly)[0]))
    print(f"\nlockstep, asked on every night: {alarms / len(nightly):.2%} of flat nights")
    for series, nights in ((1000, 100), (1000, 1000), (100, 10_000)):
        seconds = by_lockstep(program, [simulate(generator, nights, nights // 2) for _ in range(series)])[1]
        print(f"{series} series of {nights} nights: {seconds:.1f} s")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 1000)
