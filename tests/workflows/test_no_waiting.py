"""A training step never makes the host wait for a GPU. The meta device stands in: it holds no values to read."""

import contextlib
import itertools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import analognn as ann
from analognn.experiment import loop
from analognn.experiment.errors import RunStopped
from analognn.hardware import Crossbar, RingBank, SignalChain
from tests.nn.test_settings import EFFECTS

X = torch.zeros(3, 4)


class NoTransfers(TorchDispatchMode):
    """A copy to the device waits too."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.copy_):
            assert all(arg.device == result.device for arg in args if isinstance(arg, torch.Tensor))
        return result


def model():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))


@pytest.fixture
def reads_after_the_first_step(monkeypatch):
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t: reads.append(t) or [1.0] * len(t) if t.is_meta else tolist(t))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it refuses meta

    def run(net, between=lambda: None):
        optimizer, x = torch.optim.Adam(net.to("meta").parameters()), X.to("meta")
        net(x).sum().backward()
        optimizer.step()
        between()
        reads.clear()
        with NoTransfers():
            for _ in range(2):
                net(x).sum().backward()
                optimizer.step()
        assert net.source[0].weight.grad.is_meta
        return len(reads)

    return run


@pytest.mark.parametrize("effect", EFFECTS, ids=lambda effect: type(effect).__name__)
def test_an_effect(effect, reads_after_the_first_step):
    net = ann.record(model(), X)
    net.splice(ann.after("0"), effect)
    assert reads_after_the_first_step(net) == 0


@pytest.mark.parametrize(
    "chip",
    [SignalChain(), SignalChain(autorange=True), Crossbar(), RingBank()],
    ids=["chain", "autorange", "crossbar", "rings"],
)
def test_a_chip_with_direct_feedback(chip, engine, reads_after_the_first_step):
    net = ann.convert(model(), chip, X)
    net.engine = engine
    ann.nn.direct_feedback_alignment(net)
    assert reads_after_the_first_step(net) == 0


def test_a_seed_is_read_again_after_loading(reads_after_the_first_step):
    net = ann.record(model(), X)
    net.splice(ann.after("0"), ann.nn.FixedMismatch(0.1, axis=-1))
    assert reads_after_the_first_step(net, lambda: net.load_state_dict(net.state_dict())) == 1


def epoch(net, batches):
    return loop.train_epoch(net, batches, torch.optim.SGD(net.parameters()), itertools.repeat(0.1))


def test_the_training_loop_first_reads_at_its_hundredth_step():
    taken = []
    with pytest.raises(NotImplementedError, match="meta tensor"):
        epoch(model().to("meta"), (taken.append(1) or (X, torch.zeros(3).long(), 1.0) for _ in range(200)))
    assert len(taken) == 100


@pytest.mark.parametrize("bad", [2, 7])
def test_losses_that_are_read_late_add_up_alike_and_name_the_step_that_failed(bad, monkeypatch):
    batches, tallies = [(torch.randn(size, 4), torch.randint(2, (size,)), 1.0) for size in range(1, 8)], []
    for steps in (1, 3):
        monkeypatch.setattr(loop, "_steps_between_reads", lambda device, steps=steps: steps)
        torch.manual_seed(0)
        tallies.append(epoch(model(), batches))
    assert tallies[0] == tallies[1] and tallies[0].images == 28
    batches[bad - 1][0].fill_(torch.nan)
    with pytest.raises(RunStopped, match=rf"at step {bad}\."):
        epoch(model(), batches)
