import pytest

from analognn.kernels import use_backend


@pytest.fixture(autouse=True)
def _uncompiled():
    with use_backend("torch"):
        yield
