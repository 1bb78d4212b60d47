import shutil

import pytest
import torch

torch.set_num_threads(1)  # some tests fork

SKIPPED = 77  # ctest's SKIP_RETURN_CODE

skipped = set()


@pytest.fixture(autouse=True)
def remove_traces(tmp_path):
    """Those of a ResNet take gigabytes."""
    yield
    shutil.rmtree(tmp_path)


def pytest_runtest_logreport(report):
    if report.skipped:
        skipped.add(report.nodeid)


def pytest_sessionfinish(session, exitstatus):
    """A run in which every test was skipped is no pass."""
    if exitstatus == pytest.ExitCode.OK and skipped and len(skipped) == session.testscollected:
        session.exitstatus = SKIPPED
