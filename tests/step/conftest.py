import pytest

import fastformer as ff
from tests.backends.cuda.conftest import emulate  # noqa: F401
from tests.step import stand_in


@pytest.fixture
def card(monkeypatch):
    """Graphs of torch's ops alone."""
    with ff.use_backend("reference"):
        yield stand_in.install(monkeypatch)


@pytest.fixture
def emulated_card(monkeypatch, emulate):  # noqa: F811
    emulate(75)
    with ff.use_backend("cuda"):
        yield stand_in.install(monkeypatch)
