"""DistributedDataParallel, with two real processes over gloo."""

import pytest
import torch

from tests.workflows.conftest import CHIPS, build
from tests.workflows.ranks import on_two_ranks

CASES = [(chip, engine) for chip in CHIPS for engine in ("static", "stepwise")]


def work(rank, _):
    return {case: run(rank, *case) for case in CASES}


def run(rank, chip, engine):
    torch.manual_seed(rank)  # so that only DDP makes the replicas equal
    net = build(chip, engine)
    x = (1 + rank) * torch.randn(4, 2, 4, 4)
    result = {}
    for stage in "new", "loaded":
        wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(net), torch.optim.SGD(net.parameters(), 0.05)
        for _ in range(3):
            optimizer.zero_grad()
            wrapped(x).square().mean().backward()
            optimizer.step()
        # Batch normalisation keeps each rank's own statistics, as it does in a digital model.
        result[stage] = {key: value.clone() for key, value in net.state_dict().items() if "1.running" not in key}
        state, net = net.state_dict(), build(chip, engine)
        net.load_state_dict(state)
    torch.manual_seed(0)
    result["noise"] = net(torch.ones(4, 2, 4, 4)).detach()
    return result


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(work, tmp_path_factory.mktemp("ddp"))


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_replicas_and_their_ranges_stay_equal_but_their_noise_differs(case, ranks):
    first, second = (rank[case] for rank in ranks)
    for stage in "new", "loaded":
        torch.testing.assert_close(first[stage], second[stage], rtol=0, atol=0)
    learned = "analog.hardware.0." + ("range.limit" if case[0] == "crossbar" else "input_gain.running")
    for key in "0.weight", "analog.after.2.0.bound":
        assert not torch.equal(first["new"][key], first["loaded"][key])
    assert 3.5 < first["new"][learned] < 6  # the ranks' own estimates are near 3 and 6
    assert not torch.equal(first["noise"], second["noise"])
