"""The devices that tests run on. "meta" has no values, but takes the same path as a GPU up to the copy itself."""

import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = pytest.param("cuda", marks=needs_cuda)
