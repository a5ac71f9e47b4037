"""Every test here needs CUDA, and none downloads anything. `make test-gpu` runs them."""

import pytest
import torch


@pytest.fixture(autouse=True, params=["cuda"])
def device(request):
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param
