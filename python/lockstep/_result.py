"""What a comparison gives, and the run of the program that makes it."""

import copy
import json
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ._program import program


class Result:
    """What `diff` or `diff_call` found. As a string, it is the report."""

    def __init__(self, case: dict[str, Any], report: str) -> None:
        self._case = case
        self._report = report
        self.arguments: tuple[Any, ...] | None = None  # on which a call has diverged

    @property
    def verdict(self) -> str:
        """One of "identical", "equivalent", "diverged", "inconclusive" and "error"."""
        return str(self._case["verdict"])

    def to_dict(self) -> dict[str, Any]:
        """The case's entry in the JSON result."""
        return copy.deepcopy(self._case)

    def assert_equivalent(self) -> None:
        """Raises an AssertionError with the report, unless it is a pass or, with `known_failure`, a divergence."""
        __tracebackhide__ = True
        if not self._case.get("expected", {}).get("met", self.verdict in ("identical", "equivalent")):
            raise AssertionError(self._report)

    def __str__(self) -> str:
        return self._report

    def __repr__(self) -> str:
        return f"<lockstep.Result: {self.verdict}>"


def flags_of_waivers(
    allow: str | Iterable[str], tolerance: Iterable[tuple[str, float, str]], known_failure: str | None
) -> list[str]:
    flags = [f"--allow={kind}" for kind in (allow.replace(",", " ").split() if isinstance(allow, str) else allow)]
    for keys, gap, reason in tolerance:
        flags += ["--tolerance", "*", keys, str(gap), reason]
    return flags + ([] if known_failure is None else ["--known-failure", "*", known_failure])


def run_program(
    flags: Callable[[str], list[str]], names: list[str], serve: Callable[[socket.socket, str], None]
) -> Result:
    """It leads, and `serve` answers it. Both callbacks get a folder that they share with it."""
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        result, report, errors = (Path(folder, name) for name in ("result.json", "report", "errors"))
        words = [program(), "diff", *flags(folder), f"--json={result}", f"--channel={theirs.fileno()}", "--", *names]
        with report.open("w") as out, errors.open("w") as error:
            process = subprocess.Popen(words, stdout=out, stderr=error, pass_fds=[theirs.fileno()])
        theirs.close()
        try:
            serve(ours, folder)
        except BaseException:
            process.terminate()
            raise
        finally:
            ours.close()
            process.wait()
        if not result.exists():
            said = errors.read_text(errors="replace").strip()
            if process.returncode == 2:
                raise ValueError(said.rpartition("error: ")[2])
            raise RuntimeError(f"{words[0]} ended with status {process.returncode}: {said}")
        text = report.read_text(errors="replace").strip().rpartition("\n")[0].strip()  # without the count of cases
        return Result(json.loads(result.read_bytes())["cases"][0], text)
