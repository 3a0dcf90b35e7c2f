import math

import pytest
import torch
from scipy import special, stats

from analognn.kernels import Chain, Elementwise, derive, next_key, noise_scope, normal, stream_id, uniform, use_backend
from analognn.kernels.ir.random_bits import to_normal, to_uniform
from tests.kernels.samples import Gauss

N = 1 << 20


def assert_independent(a, b):
    """Five standard errors, on the values and on their sizes."""
    for first, second in ((a, b), (a.abs(), b.abs())):
        correlation = torch.corrcoef(torch.stack([first, second]).double())[0, 1]
        assert abs(correlation) < 5 / math.sqrt(len(a))


def test_the_check_of_independence_can_fail():
    a = normal((N,), 0)
    with pytest.raises(AssertionError):
        assert_independent(a, normal((N,), 1) + 0.01 * a)


@pytest.mark.parametrize("key", [0, 1, 2**63 - 1])
def test_draws_follow_their_distributions(key):
    z, u = normal((N,), key).double(), uniform((N,), key).double()
    assert stats.kstest(z, "norm", method="asymp").pvalue > 1e-3
    assert stats.kstest(u, "uniform", method="asymp").pvalue > 1e-3
    for power, mean, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)):
        assert abs((z**power).mean() - mean) < 5 * math.sqrt(variance / N)


def test_tails_have_their_weight():
    limits = torch.tensor([3.0, 4.0, 4.5, 5.0])
    counts = torch.zeros(2, 4)
    for key in range(64):
        z = normal((N,), key)
        z = z[z.abs() > 3, None]
        counts += torch.stack([(z > limits).sum(0), (z < -limits).sum(0)])
    expected = 64 * N * torch.special.ndtr(-limits.double())
    assert ((counts - expected).abs() < 4 * expected.sqrt()).all()


def test_bits_map_to_the_exact_quantiles_out_to_six_sigma():
    sizes = torch.cat([torch.arange(1000), torch.logspace(3, 9.33, 5000, dtype=torch.float64).long()])
    bits = torch.cat([sizes, -sizes - 1])
    centre = (bits.double() + 0.5) / 2**31
    exact = -centre.sign() * torch.from_numpy(special.ndtri(centre.abs().numpy() / 2))
    torch.testing.assert_close(to_normal(bits.int()).double(), exact, rtol=2e-6, atol=2e-7)
    assert exact.max() > 6.3


def test_uniform_never_reaches_its_ends():
    ends = to_uniform(torch.tensor([0, -1], dtype=torch.int32))
    assert 0 < ends[0] < ends[1] < 1
    for dtype in (torch.float16, torch.bfloat16):
        u = uniform((100_000,), 3, dtype=dtype)
        assert u.dtype == dtype and u.min() > 0 and u.max() < 1


@pytest.mark.parametrize("lag", [1, 2, 3, 8, 784, 1024, 1 << 15, 1 << 16])
def test_neighbours_are_independent(lag):
    z = normal((N,), 7)
    assert_independent(z[:-lag], z[lag:])


def test_triples_fill_the_cube_evenly():
    cells = (uniform((N, 3), 11) * 16).long() @ torch.tensor([256, 16, 1])
    assert 1e-3 < stats.chisquare(cells.bincount(minlength=4096)).pvalue < 1 - 1e-3


@pytest.mark.parametrize("other", [1, 2, 1 << 31, 1 << 32, 1 << 62])
def test_keys_are_independent_at_every_shift(other):
    a, b = normal((N,), 0), normal((N,), other)
    assert_independent(a, b)
    spectrum = torch.fft.rfft(a.double()) * torch.fft.rfft(b.double()).conj()
    assert torch.fft.irfft(spectrum).abs().max() < 6.5 * math.sqrt(N)


def test_sites_steps_and_draws_are_independent():
    sites = [normal((N,), derive(5, stream_id(name))) for name in ("fc1 after", "fc2 after")]
    assert_independent(*sites)
    effect, x = Gauss(1.0), torch.zeros(N)
    assert_independent(effect(x), effect(x))

    class Difference(Elementwise):
        def formula(self, x, noise):
            return noise.normal() - noise.normal()

    assert Difference()(x).var().item() == pytest.approx(2, rel=0.01)


def test_one_element_is_random_along_consecutive_keys():
    z = torch.stack([normal((2,), key) for key in range(10_000)])
    assert stats.kstest(z[:, 0], "norm", method="asymp").pvalue > 1e-3
    assert_independent(z[1:, 0], z[:-1, 0])
    assert_independent(z[:, 0], z[:, 1])


@pytest.mark.parametrize("draw", [normal, uniform])
def test_all_back_ends_draw_the_same_bits(draw, fused):
    actual = draw((50, 100), 123)
    with use_backend("torch"):
        assert torch.equal(actual, draw((5000,), 123).view(50, 100))
        assert torch.equal(actual.double(), draw((50, 100), 123, dtype=torch.float64))


def test_a_key_keeps_its_noise_between_releases():
    assert uniform((3,), 1).tolist() == pytest.approx([0.7910, 0.9733, 0.8705], abs=1e-4)


def test_derived_keys_do_not_collide():
    keys = {derive(derive(key, a), b) for key in range(20) for a in range(20) for b in range(20)}
    assert len(keys) == 8000
    assert min(keys) >= 0 and max(keys) < 2**63


def test_scopes_nest_and_leave_the_global_generator_alone():
    state = torch.get_rng_state()
    with noise_scope(1):
        first = next_key()
        with noise_scope(2):
            inner = next_key()
        second = next_key()
    with noise_scope(1):
        assert [next_key(), next_key()] == [first, second]
    assert len({first, second, inner}) == 3
    assert torch.equal(state, torch.get_rng_state())


def test_outside_a_scope_noise_follows_manual_seed():
    chain, x = Chain(Gauss()), torch.zeros(10)
    torch.manual_seed(4)
    first, second = chain(x), chain(x)
    torch.manual_seed(4)
    assert torch.equal(chain(x), first)
    assert not torch.equal(first, second)


def test_bad_keys_and_dtypes_are_named():
    with pytest.raises(TypeError, match=r"1\.5"):
        noise_scope(1.5)
    with pytest.raises(TypeError, match="int64"):
        normal((2,), 0, dtype=torch.int64)
