"""Evaluating a layer needs a bounded multiple of its weights' memory."""

import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import analognn as ann
from analognn._torch_private import TransparentMode
from analognn.hardware import Crossbar, MZIMesh, RingBank, drift
from analognn.hardware.photonics import mesh


class PeakMemory(TransparentMode):
    """The most bytes that the tensors made inside it took at one time."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.alive.update(one.untyped_storage() for one in tree_leaves(result) if isinstance(one, torch.Tensor))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


@pytest.mark.parametrize("chip", [MZIMesh(), RingBank(), Crossbar()], ids=lambda chip: type(chip).__name__)
def test_evaluation_takes_under_twenty_times_the_weights(chip):
    layer, x = nn.Linear(512, 1024), torch.randn(2, 512)
    net = ann.convert(layer, chip, x).eval()
    if isinstance(chip, Crossbar):
        drift(net, 3600)
    with torch.no_grad(), PeakMemory() as memory:
        net(x)
    assert 2 < memory.peak / layer.weight.nbytes < 20


@pytest.mark.parametrize("training", [False, True])
def test_a_mesh_gives_the_same_numbers_however_many_blocks_it_takes_at_a_time(training, monkeypatch):
    layer, x = nn.Conv1d(6, 10, 5, groups=2).double(), torch.randn(3, 6, 8, dtype=torch.float64)
    results = []
    for smallest in 2**30, 1:
        monkeypatch.setattr(mesh, "_SMALLEST_PIECE", smallest)
        with ann.noise_key(1):
            results.append(ann.convert(layer, MZIMesh(size=4, train_blocks=5), x).train(training)(x))
    assert_close(*results, rtol=0, atol=1e-12)
