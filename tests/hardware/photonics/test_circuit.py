"""The correction of splitter errors, loss, and converters."""

import math

import pytest
import torch
from scipy.stats import unitary_group
from torch import nn
from torch.testing import assert_close

import analognn as ann
from analognn.hardware import MZIMesh, RingBank, read_phases
from analognn.hardware.photonics import clements
from analognn.kernels import use_backend


@pytest.fixture(autouse=True)
def _uncompiled():
    with use_backend("torch"):
        yield


def test_the_correction_of_one_mzi():
    phases = torch.tensor([math.pi / 3, math.pi / 4, 1, 1], dtype=torch.float64)
    errors = torch.tensor([[0.02], [0.01]], dtype=torch.float64)
    found = clements.corrected(phases, errors)
    assert found.tolist() == pytest.approx([1.045695, 0.739164, 1 - 0.005015, 1 + 0.052751], abs=1e-6)
    assert_close(clements.rebuild(found, errors), clements.rebuild(phases))


@pytest.mark.parametrize(
    ("size", "count", "uncorrected", "corrected"),
    [(16, 40, 0.1092, 0.0037), (32, 8, 0.1602, 0.0112), (64, 3, 0.2224, 0.0227)],
)
def test_the_errors_of_random_meshes(size, count, uncorrected, corrected):
    """The stated errors are each the rms over `count` unitaries. They must lie within the spread of such samples."""
    unitaries = torch.from_numpy(unitary_group.rvs(size, 30 * count, random_state=0))
    phases = clements.decompose(unitaries)
    errors = 0.02 * torch.randn(2, len(phases), size * (size - 1) // 2, dtype=torch.float64)
    theory = 0.02 * math.sqrt(2 * (size - 1)), 0.02**2 * math.sqrt(2 * (size**2 - 1) / 3)
    for used, stated, predicted in zip(
        (phases, clements.corrected(phases, errors)), (uncorrected, corrected), theory, strict=True
    ):
        squares = (clements.rebuild(used, errors) - unitaries).abs().square().sum((1, 2)) / size
        samples = squares.view(30, count).mean(1).sqrt()
        assert abs(stated - samples.mean()) < 3 * samples.std()
        assert squares.mean().sqrt().item() == pytest.approx(predicted, rel=0.1)


def held(chip, layer):
    x = torch.eye(layer.in_features, dtype=layer.weight.dtype)
    return ann.convert(layer, chip, x).eval()(x).detach().T


def test_a_corrected_chip_is_far_closer_and_its_phases_belong_to_its_seed():
    layer = nn.Linear(32, 32, bias=False, dtype=torch.complex64)
    plain, corrected = (
        held(MZIMesh.ideal(splitter_error=0.02, correction=on), layer) - layer.weight for on in (False, True)
    )
    assert corrected.norm() < 0.08 * plain.norm()
    net = ann.convert(layer, MZIMesh(correction=True), torch.ones(32, dtype=torch.complex64))
    first = read_phases(net)["(model)"]["v_phi"]
    ann.hardware.program(net, seed=1)
    assert not torch.equal(read_phases(net)["(model)"]["v_phi"], first)


def test_each_path_loses_light_in_the_mzis_that_it_meets():
    phases = torch.full((36,), math.pi, dtype=torch.float64)  # every MZI keeps light in its waveguide
    powers = clements.rebuild(phases, loss_db=0.5).diagonal().abs().square()
    assert (10 * powers.log10()).tolist() == pytest.approx([-1.5, -3, -3, -3, -3, -1.5])


def test_the_gain_makes_up_for_the_mean_loss_and_magnifies_the_noise():
    layer, x = nn.Linear(16, 16, bias=False), torch.ones(2000, 16)
    lossy = held(MZIMesh.ideal(loss_db=0.2), layer)
    assert 0.01 < (lossy - layer.weight).norm() / layer.weight.norm() < 0.1
    assert (lossy.norm() / layer.weight.norm()).item() == pytest.approx(1, abs=0.02)
    noises = [ann.convert(layer, MZIMesh.ideal(power=1e-6, loss_db=loss), x)(x).std(0).mean() for loss in (0.2, 0)]
    assert (noises[0] / noises[1]).item() == pytest.approx(10 ** (30 * 0.2 / 20), rel=0.03)


@pytest.mark.parametrize("kind", [MZIMesh, RingBank])
def test_inputs_are_rounded_to_their_own_largest_magnitude(kind):
    layer, x = nn.Linear(10, 3), torch.randn(7, 10, requires_grad=True)
    step, y = x.detach().abs().amax(1, keepdim=True) / 3, ann.convert(layer, kind.ideal(size=4, dac_bits=3), x)(x)
    assert_close(y, layer((x / step).round() * step))
    assert_close(torch.autograd.grad(y.sum(), x)[0], layer.weight.sum(0).expand(7, -1))


@pytest.mark.parametrize("kind", [MZIMesh, RingBank])
def test_each_detector_and_pass_is_rounded_by_itself(kind):
    layer, x = nn.Linear(8, 4, dtype=torch.float64), torch.randn(7, 8, dtype=torch.float64)
    x[0] = x[0].abs()
    chip, peak, expected = kind.ideal(size=4, adc_bits=5), x.abs().amax(1, keepdim=True), layer.bias
    for block, part in zip(layer.weight.split(4, 1), x.split(4, 1), strict=True):
        if kind is MZIMesh:
            full, passes = 2 * torch.linalg.matrix_norm(block, 2), [part]
        else:
            low, high = chip.weight_range
            full, passes = 4 * block.abs().amax(1) * max(-low, high) / min(-low, high), [part.relu(), part.clamp_max(0)]
        for drive in passes:
            expected = expected + (drive @ block.T / (step := peak * full / 15)).round() * step
    assert_close(ann.convert(layer, chip, x)(x), expected)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("kind", [MZIMesh, RingBank])
def test_a_fine_adc_leaves_the_detectors_noise_as_it_was(kind, sign):
    layer, x = nn.Conv1d(6, 4, 2, groups=2), (torch.rand(6, 2) * torch.tensor([1, sign])).expand(6000, -1, -1)
    plain, converted = (ann.convert(layer, kind.ideal(size=4, power=1e-5, adc_bits=bits), x)(x) for bits in (None, 20))
    assert_close(converted.std(0), plain.std(0), rtol=0.05, atol=0)
    assert_close(converted.mean(0), layer(x[0]), rtol=0, atol=0.06 * plain.std(0).max().item())
