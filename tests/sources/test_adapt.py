import numpy as np
import pytest
import torch

import raysample as rs


@pytest.mark.parametrize("data", [range(10**30), np.array(3), torch.tensor(3)])
@pytest.mark.parametrize("wrap", [lambda data: data, rs.Shuffle, rs.BlockShuffle, lambda data: rs.Mix({"a": data})])
def test_data_with_no_usable_length_is_refused(data, wrap):
    with pytest.raises(ValueError, match="length"):
        rs.Plan(wrap(data), 2)
