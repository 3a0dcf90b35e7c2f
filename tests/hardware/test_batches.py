"""`calibrate` passes a batch in the way that the network's example call shows."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import analognn as ann
from analognn.hardware import Crossbar, calibrate

SMALL, LARGE = torch.ones(2, 4), torch.full((3, 4), 5.0)


class Takes(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, signals, gain=1.0):
        signals = signals.values() if isinstance(signals, dict) else signals
        return [self.layer(gain * signal) for signal in signals]


@pytest.mark.parametrize(
    ("example", "batch", "largest"),
    [
        ([SMALL, SMALL], [SMALL, LARGE], 5),  # the second is no gain
        ([SMALL, SMALL], [LARGE], 5),
        ([SMALL, SMALL], (SMALL, LARGE, SMALL), 5),
        ([SMALL, SMALL], ([SMALL, LARGE],), 5),
        ([SMALL, SMALL], [[SMALL, LARGE], 2.0], 10),
        ([SMALL, SMALL], {"signals": [SMALL, LARGE], "gain": 2.0}, 10),
        ({"a": SMALL, "b": SMALL}, {"a": SMALL, "b": LARGE}, 5),
        ({"a": SMALL, "b": SMALL}, {"signals": {"a": SMALL, "b": LARGE}}, 5),
        (SMALL, next(iter(DataLoader(TensorDataset(LARGE), batch_size=3))), 5),
        (SMALL, [LARGE, 2.0], 10),
    ],
)
def test_a_batch_is_one_argument_if_the_example_was_like_it(example, batch, largest):
    net = ann.convert(Takes(), Crossbar(), (example,))
    calibrate(net, [batch])
    assert net.state_dict()["analog.hardware.layer.range.limit"] == largest


def test_a_module_round_the_network_is_told_to_wrap_the_list():
    outer = nn.Sequential(ann.convert(Takes(), Crossbar(), [SMALL]))
    with pytest.raises(TypeError) as caught:
        calibrate(outer, [[SMALL, LARGE]])
    assert "[(batch,)]" in caught.value.__notes__[-1]
