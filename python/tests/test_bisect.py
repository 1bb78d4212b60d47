"""`bisect`, on scripts. The search itself, and slowdowns, are tested with the command line."""

import signal
import time

import pytest
from repositories import TRAINING, bisect, commit_all, git, script, start


@pytest.mark.slow
def test_rounding_and_a_crash_do_not_take_the_blame(tmp_path):
    commits = commit_all(tmp_path, [script(), script(3), "crash\n", script(7, bug=True)])
    (tmp_path / "train.py").write_text("work in progress")
    status, result = bisect(tmp_path, "--good", commits[0], TRAINING)
    assert (status, result["commit"]) == (1, commits[3])
    verdicts = {case["name"]: case["verdict"] for case in result["cases"]}
    assert verdicts == {commits[1]: "equivalent", commits[2]: "error", commits[3]: "diverged"}
    assert (tmp_path / "train.py").read_text() == "work in progress"


def test_a_good_commit_that_differs_from_itself_is_refused(tmp_path):
    commits = commit_all(tmp_path, [script().replace("torch.manual_seed(0)", ""), script()])
    status, error = bisect(tmp_path, "--good", commits[0], TRAINING)
    assert status == 2
    assert "agree with itself" in error
    assert "--seed 0" in error


def test_an_interruption_leaves_nothing_behind(tmp_path):
    repository, scratch, started = tmp_path / "repository", tmp_path / "scratch", tmp_path / "started"
    commits = commit_all(repository, ["", ""])
    scratch.mkdir()

    def files():
        return {file: file.read_bytes() for file in repository.rglob("*") if file.is_file()}

    before = files()
    command = f"echo > train.py; git add .; touch {started}; sleep 60"
    process = start(repository, "--good", commits[0], command, TMPDIR=str(scratch), GIT_DIR=str(repository / ".git"))
    while not started.exists() and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == -signal.SIGINT
    assert files() == before
    assert not list(scratch.iterdir())
    assert git(repository, "status", "--short") == ""
