import pytest
import torch
from held_sums import check_reductions


@pytest.mark.parametrize("seed", range(40))
def test_a_holder_measures_what_the_core_would(tmp_path, seed):
    check_reductions(tmp_path, seed, torch.device("cpu"))
