"""Git repositories with a planted commit, for `bisect`."""

import json
import os
import shlex
import subprocess
import sys

from support import PROGRAM

TRAINING = f"{shlex.quote(sys.executable)} train.py"
SCRIPT = """
import time, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.randn(20, 16, 8):
    optimizer.zero_grad()
    errors = (model(x) - x.sin()).square()
    loss = (errors * {rounding}).sum() / {rounding} / {count}
    loss.backward()
    optimizer.step()
    time.sleep({seconds})
"""


def script(rounding=1, bug=False, seconds=0.0):
    return SCRIPT.format(rounding=rounding, count=127 if bug else 128, seconds=seconds)


def git(folder, *words):
    command = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit_all(folder, texts, file="train.py"):
    """One commit for each text. Returns their hashes."""
    folder.mkdir(exist_ok=True)
    git(folder, "init", "--quiet")
    commits = []
    for number, text in enumerate(texts):
        (folder / file).write_text(text)
        git(folder, "add", file)
        git(folder, "commit", "--quiet", "--allow-empty", "--message", f"change {number}")
        commits.append(git(folder, "rev-parse", "HEAD"))
    return commits


def start(folder, *words, **variables):
    return subprocess.Popen(
        [PROGRAM, "bisect", *words, "--json", "-"],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def bisect(folder, *words, **variables):
    """The exit status, and the result or else the error."""
    process = start(folder, *words, **variables)
    out, error = process.communicate()
    return process.returncode, json.loads(out) if out else error
