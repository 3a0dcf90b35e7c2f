import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from analognn.hardware import description

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through every imported library


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _forget_kinds_of_hardware():
    """A subclass that one test defines would be offered in the messages that another checks."""
    known = dict(description._kinds)
    yield
    description._kinds.clear()
    description._kinds.update(known)


@pytest.fixture(params=["static", "stepwise"])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("ANALOGNN_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set ANALOGNN_DATA to a folder that holds MNIST/raw and the CIFAR-10 archive")
    return Path(folder).resolve()
