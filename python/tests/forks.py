"""Lets functions stand for commands, which start as forks and so without the seconds that an import of torch takes."""

import contextlib
import gc
import json
import os
import shlex
import signal
import socket
import sys
import tempfile
import threading
import traceback
from unittest import mock

import torch._dynamo  # noqa: F401, as every optimizer would

import lockstep
from lockstep._link.file_guard import guard_python_writers
from lockstep._roles.runner import Runner, attach_to_process

# The command itself. Its fork ends with it.
CLIENT = """
import json, os, socket, sys
server = socket.socket(socket.AF_UNIX)
server.connect(sys.argv[1])
socket.send_fds(server, [json.dumps([int(sys.argv[2]), dict(os.environ)]).encode() + b"\\n"], [1])
sys.exit(int(server.recv(1) or 137))
"""
diff_of_functions = lockstep.diff


def _run(client, functions, log):
    line, (output,), _, _ = socket.recv_fds(client, 1 << 20, 1)
    number, variables = json.loads(line)
    variables.pop("LOCKSTEP_FILES_HELD", None)  # the kernel holds only what descends from the command
    os.environ.update(variables)
    os.write(log.fileno(), variables["LOCKSTEP_RUN"].encode() + b"\n")
    sys.stdout = sys.stderr = os.fdopen(output, "w", buffering=1)
    threading.Thread(target=lambda: client.recv(1) or os.killpg(0, signal.SIGKILL), daemon=True).start()
    guard_python_writers()
    attach_to_process()
    status = b"0"
    try:
        functions[number]()
    except SystemExit as leaving:
        status = b"1" if leaving.code else b"0"
    except BaseException:
        status = b"1"
        traceback.print_exc()
    Runner.current.end()
    sys.stdout.flush()
    client.send(status)


def _in_a_fork(work):
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        work()
    finally:
        os._exit(0)


@contextlib.contextmanager
def as_commands(*functions, requests=None):
    """Afterwards, `requests` has what lockstep asked of each start."""

    def serve():
        gc.freeze()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            with listener.accept()[0] as client:
                _in_a_fork(lambda: (signal.signal(signal.SIGCHLD, signal.SIG_DFL), _run(client, functions, log)))

    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX) as listener,
        tempfile.TemporaryFile("a+") as log,
    ):
        listener.bind(f"{folder}/forks")
        listener.listen()
        server = _in_a_fork(serve)
        try:
            words = [sys.executable, "-I", "-S", "-c", CLIENT, f"{folder}/forks"]
            yield [shlex.join([*words, str(number)]) for number in range(len(functions))]
        finally:
            os.kill(server, signal.SIGKILL)
            os.waitpid(server, 0)
            log.seek(0)
            if requests is not None:
                requests += map(json.loads, log)


def diff_in_turns(reference, candidate, steps=None, hold_from=0, requests=None, **options):
    """As lockstep.diff, with runs that stay alive and hold their tensors, however small."""
    sides = [reference, candidate]
    with (
        as_commands(*sides, requests=requests) as commands,
        mock.patch.dict(os.environ, LOCKSTEP_HOLD_FROM=str(hold_from)),
    ):
        sides = [side if isinstance(side, str) else command for side, command in zip(sides, commands, strict=True)]
        return diff_of_functions(*sides, steps, **{"name": "forks"} | options)
