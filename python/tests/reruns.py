"""Holds two trainings to each other through the program's runner, which asks for each run that a check needs.

A run is a fork of this process, so that none waits for its imports.
"""

import json
import os
import select
import subprocess
import sys
import traceback

import torch._dynamo  # noqa: F401 (the recorder needs it, and it takes seconds)
from support import PROGRAM

STAND_IN = """#!/bin/sh
[ -n "$LOCKSTEP_TRACE" ] || exec "{python}" "$@"
printf '%s\\n' {side} "$LOCKSTEP_TRACE" "$LOCKSTEP_FOLLOW" "$LOCKSTEP_RUN" > "{folder}/asked.txt"
echo > "{folder}/asked"
status=$(cat "{folder}/answered")
cat "{folder}/log" >&2
exit "$status"
"""


def forked(training, variables, log):
    """Returns the exit status."""
    if child := os.fork():
        return min(abs(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])), 255)
    os.environ.update(variables)
    sys.stdout = sys.stderr = log.open("w")
    try:
        training.record("unused")
    except SystemExit as leaving:
        os._exit(leaving.code or 0)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)


def rerun(folder, plain, fast, *flags):
    """The case of the result."""
    folder.mkdir(exist_ok=True)
    sides = {"plain": plain, "fast": fast}
    for side in sides:
        (folder / side).write_text(STAND_IN.format(python=sys.executable, side=side, folder=folder))
        (folder / side).chmod(0o755)
    for pipe in ("asked", "answered"):
        os.mkfifo(folder / pipe)
    words = ["upgrade", "--from", folder / "plain", "--to", folder / "fast", "--script", __file__, *flags]
    with (
        open(folder / "asked", "r+b", buffering=0) as asked,
        subprocess.Popen([PROGRAM, *words, "--json", folder / "result.json"], stdout=subprocess.DEVNULL) as program,
    ):
        while program.poll() is None:
            if select.select([asked], [], [], 0.02)[0]:
                asked.read(1)
                side, *values = (folder / "asked.txt").read_text().splitlines()
                variables = zip(("LOCKSTEP_TRACE", "LOCKSTEP_FOLLOW", "LOCKSTEP_RUN"), values, strict=True)
                (folder / "answered").write_text(str(forked(sides[side], variables, folder / "log")))
    return json.loads((folder / "result.json").read_text())["cases"][0]
