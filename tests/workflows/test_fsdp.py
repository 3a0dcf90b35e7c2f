"""`fully_shard` on two real processes, against the same network unsharded."""

import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import analognn as ann
from analognn.hardware import Crossbar, SignalChain
from tests.workflows.ranks import on_two_ranks, outcome

CHIPS = {"crossbar": Crossbar(rows=5), "clipping": Crossbar(clip_sigma=1.5), "gains": SignalChain(autorange=True)}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.fc = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.fc(self.attention(x, x, x, need_weights=False)[0]).tanh()


class Model(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.start, self.recompute = nn.Conv1d(3, 8, 3), recompute
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Parameter(torch.randn(3, 8) / 3)

    def forward(self, x):
        x = self.start(x).mT
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
        return x @ self.head.T

    def scores(self, x):
        return self(x)


def batch(seed=0, dtype=torch.float64):
    return (1 + seed) * torch.randn(4, 3, 6, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def build(chip="crossbar", recompute=False, dtype=torch.float64, between=True):
    """In float64, so that the order of a sum does not move a converter's level."""
    torch.manual_seed(0)
    net = ann.convert(Model(recompute).to(dtype), CHIPS[chip], batch(dtype=dtype))
    net.splice(ann.param("blocks.*.fc.weight"), ann.nn.GaussianNoise(0.05))
    net.splice(ann.after("blocks.0"), ann.precision.Quantize(6, nn.Parameter(torch.tensor(2.0, dtype=dtype))))
    if between:
        net.splice(ann.between("blocks.0", "blocks.1.attention"), ann.nn.GaussianNoise(0.05))
    return net


def shard(net, units="blocks and network", **options):
    options.setdefault("mesh", init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    wrapped = nn.Sequential(net) if units == "a module round it" else net
    for unit in {
        "blocks and network": [*net.source.blocks, net],
        "blocks and source": [*net.source.blocks, net.source],
        "through the network": [*net.blocks, net],
        "each layer": [net.source.start, *(block.fc for block in net.source.blocks), *net.source.blocks, net],
        "network alone": [net],
        "a module round it": [wrapped],
    }[units]:
        fully_shard(unit, **options)
    return wrapped


def train(module, x, steps=2, optimizer=None, call=None):
    optimizer = optimizer or torch.optim.Adam(module.parameters(), 0.02, eps=1e-4, foreach=True)
    for step in range(steps):
        optimizer.zero_grad()
        for part in range(2):
            with ann.noise_key(2 * step + part):
                loss = (call or module)(x).square().mean()
            loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0, foreach=bool(step % 2))
        optimizer.step()
    return optimizer


def calibrate(module, batches):
    with ann.noise_key(8):
        ann.hardware.calibrate(module, batches)


def whole_state(net):
    """Without the fingerprints, which tell the last bit of a weight."""
    state = {key: one for key, one in net.state_dict().items() if not key.endswith("fingerprint")}
    return {key: one.full_tensor() if isinstance(one, DTensor) else one for key, one in state.items()}


def evaluated(module, x):
    with torch.no_grad(), ann.noise_key(9):
        return module.eval()(x)


def matches_the_unsharded_run(rank, _, chip="crossbar", units="blocks and network", recompute=False):
    plain, net = build(chip), build(chip, recompute)
    start, sharded = plain.source.head.detach().clone(), shard(net, units)
    for module in plain, sharded:
        train(module, batch(), 2)
        calibrate(module, [batch()])
        train(module, batch(), 1)
        if chip != "gains":
            ann.hardware.program(module, seed=3)
            ann.hardware.drift(module, 86_400)
    assert isinstance(net.source.head, DTensor) and not torch.allclose(plain.source.head, start)
    assert_close(evaluated(sharded, batch()), evaluated(plain, batch()))
    assert_close(whole_state(net), whole_state(plain))


def matches_ddp_on_other_batches(rank, _, chip="crossbar", hybrid=False):
    plain, net = build(chip), build(chip)
    mesh = (
        init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards"))
        if hybrid
        else init_device_mesh("cpu", (2,))
    )
    replicated = nn.parallel.DistributedDataParallel(plain)
    replicated._sync_module_buffers = lambda *_, **__: None  # or the first rank's levels would win at each call
    for module in replicated, shard(net, mesh=mesh):
        train(module, batch(rank))
        calibrate(module, [batch(rank)])
        train(module, batch(rank))
    assert_close(whole_state(net), whole_state(plain))


def a_distributed_checkpoint_resumes(rank, folder, **options):
    folder, dtype = folder / f"saved {len(options)}", torch.float32
    first, second, plain, x = *(build(dtype=dtype) for _ in range(3)), batch(dtype=dtype)
    optimizers = [train(shard(net, **options), x, steps) for net, steps in ((first, 2), (second, 1))]
    ann.hardware.program(first, seed=5)
    ann.hardware.drift(first, 1e6)
    dcp.save(dict(zip("mo", get_state_dict(first, optimizers[0]), strict=True)), checkpoint_id=folder)
    dcp.load(state := dict(zip("mo", get_state_dict(second, optimizers[1]), strict=True)), checkpoint_id=folder)
    set_state_dict(second, optimizers[1], model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_close(evaluated(second, x), y := evaluated(first, x), rtol=0, atol=0)
    assert [float(age) for key, age in second.state_dict().items() if key.endswith(".age")] == [1e6] * 12
    if not options:
        dcp.load(state := {"m": plain.state_dict()}, checkpoint_id=folder)
        plain.load_state_dict(state["m"])
        assert_close(evaluated(plain, x), y)
    for net, optimizer in zip((first, second), optimizers, strict=True):
        train(net.train(), x, 2, optimizer)
    assert_close(whole_state(second), whole_state(first), rtol=0, atol=0)


def the_summary_and_later_edits_work(rank, _):
    plain, net = build(), shard(build())
    for one in plain, net:
        one(batch()).sum().backward()
        one.splice(ann.param("start.weight"), ann.nn.GaussianNoise(0.1))
        ann.hardware.configure(one, adc_bits=5)
    assert net.summary().analog_share == plain.summary().analog_share
    assert_close(evaluated(net, batch()), evaluated(plain, batch()))
    rows = [
        ann.hardware.evaluate_chips(one, lambda n: n(batch()).std(), chips=2, ages=[99], progress=False)
        for one in (net, plain)
    ]
    assert_close(*rows)


def what_cannot_work_is_refused(rank, folder):
    net, mesh = shard(build()), init_device_mesh("cpu", (2,))
    for attempt, words in [
        (lambda: ann.save(net, folder / "whole"), "torch.distributed.checkpoint"),
        (lambda: ann.analysis.diagnose(net, torch.sum, batch()), "is sharded"),
        (lambda: ann.hardware.adapt(net, [batch()], progress=False), "is sharded"),
        (lambda: ann.convert(fully_shard(nn.Linear(6, 2).double(), mesh=mesh), Crossbar(), batch()), "before calling"),
    ]:
        with pytest.raises(ann.GraphError, match=words):
            attempt()
    with pytest.raises(ann.GraphError, match="meta device"):
        shard(ann.convert(Model(False).to("meta"), Crossbar(), batch(dtype=torch.float32).to("meta")))
    grid = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    for with_fsdp in False, True:
        net = build()
        parallelize_module(net.source.blocks[0].fc, grid["tensor"], ColwiseParallel())
        with pytest.raises(ann.GraphError, match=r"blocks\.0\.fc\.weight.*tensor parallelism"):
            (shard(net, mesh=grid["data"]) if with_fsdp else net)(batch())


def a_method_trains_like_a_call(rank, _, units):
    called, method = (shard(build(between=False), units) for _ in range(2))
    train(called, batch(rank))
    train(method, batch(rank), call=method.scores)
    assert_close(whole_state(method), whole_state(called))
    with torch.inference_mode(), ann.noise_key(9):
        y = method.eval().scores(batch())
    assert_close(y, evaluated(called, batch()))


def a_result_that_hides_its_tensors_trains(rank, _):
    plain, net = build(), build()
    for one in plain, net:
        one.source.register_forward_hook(lambda module, args, y: torch.distributions.Normal(y, 1.0))
    for unit in *net.source.blocks, net.source.start:
        fully_shard(unit, reshard_after_forward=False)
    for one in plain, net:
        calibrate(one, [batch()])
        with ann.noise_key(1):
            one(batch()).mean.square().mean().backward()
    assert_close(
        *([p.grad.full_tensor() if one is net else p.grad for p in one.analog.parameters()] for one in (net, plain))
    )


def the_ranks_take_the_first_ones_edits_and_checkpoint(rank, _):
    def edited(seed):
        net = build()
        torch.manual_seed(seed)
        net.splice(ann.after("blocks.1"), ann.nn.FixedMismatch(0.1, axis=-1), nn.Linear(8, 8).double())
        return net

    plain, net = edited(0), shard(edited(rank))
    assert_close(evaluated(net, batch()), evaluated(plain, batch()))
    ann.hardware.program(plain, seed=4)
    ann.hardware.drift(plain, 1e7)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    net.reshard()
    set_model_state_dict(net, {} if rank else plain.state_dict(), options=options)
    assert_close(evaluated(net, batch()), evaluated(plain, batch()))


def the_example_learns_and_resumes(rank, folder):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/sharded.py"))["main"]
    trained, loaded = main(["--epochs", "3", "--out", str(folder / "example")])
    assert trained == loaded > 0.75


UNITS = "blocks and source", "through the network", "each layer", "network alone", "a module round it"
CASES = {
    **{f"unsharded, {chip}": partial(matches_the_unsharded_run, chip=chip) for chip in CHIPS},
    **{f"unsharded, {units}": partial(matches_the_unsharded_run, units=units) for units in UNITS},
    "unsharded, activation checkpointing": partial(matches_the_unsharded_run, recompute=True),
    **{f"ddp, {chip}": partial(matches_ddp_on_other_batches, chip=chip) for chip in ("crossbar", "gains")},
    "ddp, hybrid": partial(matches_ddp_on_other_batches, hybrid=True),
    "checkpoint": a_distributed_checkpoint_resumes,
    "checkpoint, bfloat16": partial(a_distributed_checkpoint_resumes, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
    "example": the_example_learns_and_resumes,
    **{
        f"method, {units}": partial(a_method_trains_like_a_call, units=units)
        for units in ("blocks and network", UNITS[0])
    },
    "hidden result": a_result_that_hides_its_tensors_trains,
    "first rank": the_ranks_take_the_first_ones_edits_and_checkpoint,
    "edits": the_summary_and_later_edits_work,
    "refusals": what_cannot_work_is_refused,
}


def work(rank, folder):
    return {name: outcome(case, rank, folder) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(work, tmp_path_factory.mktemp("fsdp"))


@pytest.mark.parametrize("case", CASES)
def test_sharded(case, ranks):
    for failure in filter(None, (rank[case] for rank in ranks)):
        pytest.fail(failure, pytrace=False)
