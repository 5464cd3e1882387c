import pytest
import torch

import fastformer as ff


@pytest.fixture(autouse=True)
def on_the_cpus_kernels():
    torch.manual_seed(0)
    with ff.use_backend("cpu"):
        yield
