"""Sparse inputs, weights and gradients give what their dense twins give."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import analognn as ann
from analognn.hardware import Crossbar, MZIMesh, RingBank, SignalChain, calibrate
from analognn.kernels import use_backend

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta", "ignore:Sparse invariant")
chips = pytest.mark.parametrize(
    "chip", [SignalChain(autorange=True), Crossbar(), MZIMesh(size=4), RingBank()], ids=lambda chip: type(chip).__name__
)
layouts = pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=["coo", "csr"])


@chips
@layouts
def test_a_sparse_input_gives_what_the_dense_one_gives(chip, layout, engine):
    model, x = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)), torch.randn(16, 6).relu()
    results = []
    for given in x, x.to_sparse(layout=layout):
        net = ann.convert(twin := copy.deepcopy(model), chip, given)
        net.engine = engine
        with ann.noise_key(1):
            calibrate(net, [given])
            y = net(given)
            results.append((y, torch.autograd.grad(y.square().sum(), list(twin.parameters())), net.eval()(given)))
    assert_close(*results, rtol=0, atol=0)


@chips
def test_a_sparse_weight_gives_what_the_dense_one_gives(chip):
    layer, x = nn.Linear(6, 8), torch.randn(16, 6)
    layer.weight.data.relu_()
    sparse = copy.deepcopy(layer)
    sparse.weight = nn.Parameter(layer.weight.detach().to_sparse_csr())
    results = []
    for model in layer, sparse:
        net = ann.convert(model, chip, x)
        ann.hardware.program(net, 3)
        with ann.noise_key(1):
            (y := net(x)).square().sum().backward()
            results.append((y, net.eval()(x), model.weight.grad.to_dense() * (layer.weight != 0)))
    assert_close(*results, rtol=0, atol=0)


def test_a_sparse_weight_is_clipped_after_a_step():
    layer, x = nn.Linear(6, 8), torch.randn(16, 6)
    weight = layer.weight.detach().relu()
    layer.weight = nn.Parameter(weight.to_sparse_csr())
    net = ann.convert(layer, Crossbar.ideal(clip_sigma=1), x)
    net(x)
    ann.hardware.step(net)
    assert_close(layer.weight.to_dense(), weight.clamp(max=weight.std()))


@layouts
@pytest.mark.parametrize("wrap", [ann.nn.Chain, ann.nn.StraightThrough])
def test_a_splice_keeps_the_layout_and_reaches_the_zeros(layout, wrap, engine):
    x = torch.randn(16, 6).relu()
    net = ann.record(nn.Sequential(nn.Identity()), sparse := x.to_sparse(layout=layout))
    net.engine = engine
    net.splice(ann.after("0"), wrap(ann.nn.Clamp(0.25, 1)))
    assert net(sparse).layout == layout
    assert torch.equal(net(sparse).to_dense(), x.clamp(0.25, 1))


def test_a_value_that_an_effect_rounds_to_zero_keeps_its_gradient():
    x = torch.tensor([[0.1, 0.0, 0.9]]).to_sparse().requires_grad_()
    ann.precision.ReducePrecision(1)(x).to_dense().sum().backward()
    assert x.grad.to_dense().tolist() == [[1, 0, 1]]


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("effects", [[ann.nn.Clamp()], [nn.Hardtanh(), ann.nn.GaussianNoise(0)]], ids=["own", "mixed"])
def test_a_sparse_embedding_trains_through_a_splice(effects, backend, engine):
    model, rows = nn.Sequential(nn.Embedding(9, 6, sparse=True)), torch.tensor([1, 4, 4, 7])
    twin, net = copy.deepcopy(model[0]), ann.record(model, rows)
    net.engine = engine
    net.splice(ann.param("0.weight"), *effects)
    for function, module in (net, net), (lambda rows: twin(rows).clamp(-1, 1), twin):
        optimizer = torch.optim.SparseAdam(list(module.parameters()), lr=0.1)
        for batch in rows, rows[:2], rows + 1:
            optimizer.zero_grad()
            with use_backend(backend):
                function(batch).square().sum().backward()
            optimizer.step()
    assert_close(model[0].weight, twin.weight)


def test_a_splice_on_a_sparse_gradient_leaves_it_sparse():
    model, rows = nn.Sequential(nn.Embedding(9, 6, sparse=True)), torch.tensor([1, 4, 4, 4])
    net = ann.record(model, rows)
    net.splice(ann.grad(ann.param("0.weight")), ann.nn.Clamp(-2, 2))
    net(rows).sum().backward()
    gradient = model[0].weight.grad.coalesce()
    assert gradient.indices().tolist() == [[1, 4]] and gradient.values().tolist() == [[1] * 6, [2] * 6]
