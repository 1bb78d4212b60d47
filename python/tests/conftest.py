import os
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


@pytest.fixture
def device():
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    if os.environ.get("LOCKSTEP_REQUIRE_GPU") == "1":
        pytest.fail("LOCKSTEP_REQUIRE_GPU=1, but torch finds no GPU")
    pytest.skip("needs a GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only at night")


def pytest_runtest_logreport(report):
    if report.skipped:
        skipped.add(report.nodeid)


def pytest_sessionfinish(session, exitstatus):
    """A run in which every test was skipped is no pass."""
    if exitstatus == pytest.ExitCode.OK and skipped and len(skipped) == session.testscollected:
        session.exitstatus = SKIPPED
