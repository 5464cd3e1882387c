import re
from importlib import metadata, util

import pytest
from torch.torch_version import TorchVersion

from tests.nn.conftest import seeded

__all__ = ["seeded"]

# Tests that do not apply to an older transformers: the first release known to pass, and why.
NEWER_RELEASES = {
    r"says_why\[switch_transformers": ("5.27", "its experts have no limit, so it is packed"),
    r"says_why\[deepseek_v32": ("5.27", "it is missing, or packed around its own attention"),
    r"ddp_and_fsdp2|stocks_losses\[t5": ("5.15", "T5 has only eager attention"),
    r"another_shape\[(?!\w*bert).*trac": ("5.15", "a stock causal mask cannot be traced either"),
}


@pytest.fixture(autouse=True)
def skip_on_older_releases(request):
    for pattern, (release, reason) in NEWER_RELEASES.items():
        if re.search(pattern, request.node.name) and util.find_spec("transformers"):
            installed = metadata.version("transformers")
            if TorchVersion(installed) < release:
                pytest.skip(f"in transformers {installed}, {reason}")
