"""The resistor network, against a dense nodal solve, CrossSim 3.2's values and closed forms."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import analognn as ann
from analognn.hardware import PCM, Crossbar, IRDrop, Wires
from analognn.hardware.crossbar.circuit import wires as wires_module

G = torch.tensor([[100, 20], [50, 80], [10, 60.0]], dtype=torch.float64)
W = torch.tensor([[1, -0.2], [-0.5, 0.8], [0.1, -0.6]], dtype=torch.float64)


def nodal(g, wires):
    """Kirchhoff's laws, with one unknown for each node's voltage and each wire's current. `g` is [k, rows, columns]."""
    g, (k, n, m) = g.numpy() * 1e-6, g.shape
    names = [("u", *at) for at in np.ndindex(k, n, m)] + [("iu", *at) for at in np.ndindex(k, n, m)]
    names += [(kind, *at) for kind in ("c", "ic") for at in np.ndindex(n, m)]
    index, equations, drives = {name: at for at, name in enumerate(names)}, [], np.zeros((len(names), k, n))
    for p, j, i in np.ndindex(k, n, m):
        drives[len(equations), p, j] = i == 0
        ohms = wires.row_ohms + wires.driver_ohms * (i == 0)
        equations.append({("u", p, j, i): 1, ("u", p, j, i - 1): -1, ("iu", p, j, i): ohms})
        device = {("u", p, j, i): -g[p, j, i], ("c", j, i): g[p, j, i]}
        equations.append({("iu", p, j, i): 1, ("iu", p, j, i + 1): -1} | device)
    for j, i in np.ndindex(n, m):
        ohms = wires.column_ohms + wires.sense_ohms * (j == 0)
        equations.append({("c", j, i): 1, ("c", j - 1, i): -1, ("ic", j, i): -ohms})
        devices = {("u", p, j, i): -g[p, j, i] for p in range(k)} | {("c", j, i): g[:, j, i].sum()}
        equations.append({("ic", j, i): 1, ("ic", j + 1, i): -1} | devices)
    matrix = np.zeros((len(names), len(names)))
    for row, terms in enumerate(equations):
        for name in terms.keys() & index.keys():
            matrix[row, index[name]] = terms[name]
    solution = np.linalg.solve(matrix, drives.reshape(len(names), -1))
    return torch.from_numpy(solution[[index["ic", 0, i] for i in range(m)]].T.reshape(k, n, m)) * 1e6


ohms = st.sampled_from([0.0, 0.35, 7.0, 300.0])


@settings(max_examples=120)
@given(st.integers(1, 9), st.integers(1, 9), ohms, ohms, ohms, ohms, st.sampled_from("AB"), st.integers(0, 999))
def test_the_solver_equals_a_dense_nodal_solve(rows, columns, row, column, driver, sense, topology, seed):
    wires = Wires(row, column, driver, sense, topology=topology)
    g = torch.rand(2, 2, rows, columns, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    g = 100 * (g - 0.3).clamp_min(0)
    arrays = g if topology == "B" else g.view(4, 1, rows, columns)
    expected = torch.stack([nodal(one, wires) for one in arrays]).view(g.shape)
    assert_close(wires.transfer(g), expected, rtol=0, atol=1e-9 * 100)


@pytest.mark.parametrize(
    ("driver", "sense", "expected"),
    [
        (0, 0, [[95.789505, 19.147394], [47.299937, 73.994234], [9.506313, 55.274987]]),
        (0, 300, [[91.583889, 18.343665], [45.233746, 70.835722], [9.097626, 52.911321]]),
        (500, 300, [[86.715430, 17.472204], [42.761891, 66.858121], [8.913693, 51.328537]]),
    ],
)
def test_a_small_array(driver, sense, expected):
    assert_close(Wires(100, 200, driver, sense).transfer(G), G.new_tensor(expected), rtol=0, atol=1e-6)


def test_one_device_and_a_pair_of_currents():
    assert Wires(100, 200).transfer(G[:1, :1]).item() == pytest.approx(1 / (1 / 100 + 300e-6), abs=1e-9)
    currents = G.new_tensor([0.2, -0.1, 0.15]) @ Wires(100, 200).transfer(G)
    assert currents.tolist() == pytest.approx([15.853854, 4.721303], abs=1e-6)


def test_a_uniform_array_is_weakest_in_its_far_corner():
    shares = Wires().transfer(torch.full((128, 128), 25.0, dtype=torch.float64)) / 25
    found = [shares[0, 0], shares[0, -1], shares[-1, 0], shares[-1, -1], shares.mean()]
    assert found == pytest.approx([0.997865, 0.930937, 0.930937, 0.872519, 0.912546], abs=1e-6)


def on_chip(weights, **settings):
    """A layer with these [rows, outputs]."""
    layer = nn.Linear(*weights.shape, bias=False, dtype=weights.dtype)
    layer.weight.data = weights.T.clone()
    return ann.convert(layer, Crossbar.ideal(**settings), torch.eye(len(weights), dtype=weights.dtype))


def held(net):
    return net(torch.eye(net.in_features, dtype=net.weight.dtype))


@pytest.mark.parametrize(
    ("topology", "expected"),
    [
        ("A", [[0.968983, -0.196150], [-0.487805, 0.763359], [0.097380, -0.570273]]),
        ("B", [[0.959765, -0.193267], [-0.476578, 0.743514], [0.095506, -0.553279]]),
    ],
)
def test_signed_weights_through_a_whole_chip(topology, expected):
    class Unscaled(ann.hardware.WeightMapping):
        def scales(self, matrix, tiles):
            return matrix.new_ones(len(matrix), 1)

    class Chip(Crossbar):
        def build_mapping(self):
            return Unscaled(self)

    layer = nn.Linear(3, 2, bias=False, dtype=W.dtype)
    layer.weight.data = W.T.clone()
    net = ann.convert(layer, Chip.ideal(wires=Wires(100, 200, g_max=100, topology=topology)), W.T).eval()
    assert_close(held(net), W.new_tensor(expected), rtol=0, atol=1e-6)


def weights(size):
    return (0.4 * torch.randn(size, size, dtype=torch.float64)).clamp(-1, 1)


@pytest.mark.parametrize(("size", "ladders", "ignored"), [(128, 4e-5, 0.017), (256, 6e-4, 0.065)])
def test_how_far_the_ladders_and_no_wires_are_from_the_solution(size, ladders, ignored):
    exact = Wires().transfer(g := 25 * weights(size).clamp_min(0))
    distances = [((one - exact).norm() / exact.norm()).item() for one in (Wires().transfer(g, exact=False), g)]
    assert distances == [pytest.approx(ladders, rel=0.2), pytest.approx(ignored, rel=0.06)]


@pytest.mark.parametrize(
    ("size", "g_max", "inputs", "percents"),
    [
        (512, 5, torch.sign, [5.02, 5.05, 2.62, 4.94, 1.11]),
        (512, 25, torch.relu, [0.71, 20.6, 15.6, 23.8, 7.61]),
        (128, 5, torch.clone, [0.091, 0.342, 0.176, 0.334, 0.078]),
        (128, 25, torch.clone, [0.091, 1.68, 0.875, 1.65, 0.387]),
        (128, 25, torch.relu, [0.048, 1.72, 1.21, 1.92, 0.613]),
    ],
)
def test_the_formula_beside_the_circuit(size, g_max, inputs, percents):
    """The formula; B and A with column wires only; A with both; and that after the best gain for each column."""
    w, x = weights(size), inputs((torch.randn(500, size, dtype=torch.float64) / 3).clamp(-1, 1))
    ideal, pair = x @ w, g_max * torch.stack([w, -w]).clamp_min(0)
    exposed = x @ (w * IRDrop.exposure(size, w)[:, None])
    sums = [IRDrop()(ideal, load=x.abs() @ w.abs(), exposed=exposed, rows=size)]
    for wires in Wires(0, topology="B"), Wires(0), Wires():
        sums.append(x @ torch.sub(*wires.transfer(pair)) / g_max)
    sums.append(sums[-1] * (sums[-1] * ideal).sum(0) / sums[-1].square().sum(0))
    assert [100 * ((one - ideal).norm() / ideal.norm()).item() for one in sums] == pytest.approx(percents, rel=0.12)


@pytest.mark.parametrize("wires", [Wires(0, 40, 0, 99), Wires(0, 40, topology="B"), Wires(40, 0, 99, 0)], ids=str)
def test_the_ladders_are_exact_with_one_kind_of_wire(wires):
    g = 50 * torch.rand(2, 37, 19, dtype=torch.float64)
    expected = nodal(g, wires) if wires.topology == "B" else torch.cat([nodal(one[None], wires) for one in g])
    assert_close(wires.transfer(g, exact=False), expected, rtol=1e-9, atol=0)


@pytest.mark.filterwarnings("ignore:.torch.jit.script. is deprecated")
@pytest.mark.parametrize("topology", "AB")
def test_the_ladders_have_their_true_derivatives(topology):
    wires, g = (
        Wires(200, 300, 50, 400, topology=topology),
        (50 * torch.rand(2, 18, 3, dtype=torch.float64)).requires_grad_(),
    )
    assert torch.autograd.gradcheck(lambda g: wires.transfer(g, exact=False), g, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda g: wires.transfer(g, exact=False), g, fast_mode=True)


def test_on_long_wires_the_gradient_is_close_and_sees_the_load():
    wires, g = Wires(3, 3, 20, 20), (25 * torch.rand(150, 100, dtype=torch.float64)).requires_grad_()
    upstream, step = torch.rand_like(g), torch.rand_like(g)
    (grad,) = torch.autograd.grad(wires.transfer(g, exact=False), g, upstream)
    ends = [(wires.transfer(g.detach() + sign * 1e-3 * step, exact=False) * upstream).sum() for sign in (1, -1)]
    slope, without_load = (ends[0] - ends[1]).item() / 2e-3, (wires.shares(g) * upstream * step).sum().item()
    assert (grad * step).sum().item() == pytest.approx(slope, rel=0.01) and without_load > 1.2 * slope


def test_rows_cols_and_groups_each_cut_the_array():
    layer, wires = nn.Conv1d(10, 10, 1, groups=2, bias=False, dtype=torch.float64), Wires(900, 700, 50, 30)
    x = torch.eye(10, dtype=torch.float64)[..., None]
    net, w = ann.convert(layer, Crossbar.ideal(rows=3, cols=3, wires=wires), x), layer.weight.detach()[..., 0]
    expected = torch.zeros(10, 10, dtype=torch.float64)
    for group, rows, columns in itertools.product((0, 5), *[(slice(0, 3), slice(3, 5))] * 2):
        tile = w[group : group + 5][columns, rows].T
        scale = tile.abs().amax(0)
        plus, minus = (nodal(25 * (sign * tile / scale).clamp_min(0)[None], wires)[0] for sign in (1, -1))
        expected[group : group + 5, group : group + 5][rows, columns] = (plus - minus) / 25 * scale
    assert_close(net.eval()(x)[..., 0], expected)
    digital = layer(x)[..., 0]
    assert (net.train()(x)[..., 0] - expected).norm() < 0.1 * (digital - expected).norm()


def test_it_is_solved_once_for_each_programming_and_age(monkeypatch):
    solves, solve = [], wires_module.by_merging
    monkeypatch.setattr(wires_module, "by_merging", lambda *given: solves.append(1) or solve(*given))
    net = on_chip(W, wires=Wires(), device=PCM()).eval()
    counts = []
    for change in print, print, lambda: ann.hardware.drift(net, 99), print, net.train:
        change()
        held(net)
        counts.append(len(solves))
    assert counts == [1, 1, 2, 2, 2]


def test_g_max_follows_the_device():
    def result(g_max):
        return held(on_chip(W, wires=Wires(100, 100, g_max=g_max), device=ann.hardware.ReRAM(0)).eval())

    assert torch.equal(result(None), result(40)) and not torch.allclose(result(None), result(25))
    assert_close(result(25), held(on_chip(W, wires=Wires(100, 100)).eval()))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("topology", "AB")
def test_programming_through_the_wires_mends_all_that_the_window_allows(topology, training):
    w = weights(48)
    errors = [
        (held(on_chip(w, wires=Wires(8, 8, topology=topology, programming=way)).train(training)) - w) / w.abs().amax(0)
        for way in ("blind", "through")
    ]
    reachable = w.abs() < 0.7 * w.abs().amax(0)
    assert errors[1][reachable].norm() < 0.1 * errors[0][reachable].norm()
    assert (errors[1] * w.sign())[w.abs() == w.abs().amax(0)].max() < -0.003


def test_training_learns_round_the_wires():
    target, x = weights(24), torch.eye(24, dtype=torch.float64)
    net = on_chip(target, wires=Wires(40, 40))
    before, optimizer = (net.eval()(x) - target).norm(), torch.optim.SGD(net.parameters(), 0.4)
    for _ in range(30):
        optimizer.zero_grad()
        (net.train()(x) - target).square().sum().backward()
        optimizer.step()
    assert (net.eval()(x) - target).norm() < 0.1 * before


def test_an_array_that_is_too_large_is_refused():
    with pytest.raises(ValueError, match=r"2 rows and 2049 columns.*cols=512"):
        held(on_chip(torch.ones(2, 2049), wires=Wires()))


def test_a_long_and_heavily_loaded_wire_does_not_overflow():
    g, wires = torch.full((1024, 2), 1000.0), Wires(0, 100, sense_ohms=50)
    assert_close(wires.transfer(g, exact=False), wires.transfer(g), rtol=1e-4, atol=1e-6)
