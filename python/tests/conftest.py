import shutil

import pytest
import torch

torch.set_num_threads(1)  # some tests fork


@pytest.fixture(autouse=True)
def remove_traces(tmp_path):
    """Those of a ResNet take gigabytes."""
    yield
    shutil.rmtree(tmp_path)
