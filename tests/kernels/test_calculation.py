"""Statistics and the arithmetic on them, on each back end, against torch in float64."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from analognn.kernels import use_backend
from analognn.kernels.calculation import Calculation
from analognn.kernels.ir.expr import peak, total

STATISTIC = Calculation(lambda x, y, scale, count: (total(x * y * scale) / count, peak(x), scale + total(x)))
PAIR = Calculation(lambda x, unit: (x / unit, (x / unit).abs()))


@pytest.fixture(params=["numba", "torch", "triton"], autouse=True)
def backend(request):
    if request.param == "triton" and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    with use_backend(request.param):
        yield request.param


def exact(x, y, scale):
    x, y, scale = x.double(), y.double(), scale.double()
    return [(x * y * scale).mean(), x.abs().max(), scale + x.sum()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(), (1,), (1024,), (7, 300)])
def test_totals_and_peaks_in_any_layout(shape, dtype):
    x, y, scale = torch.randn(shape).to(dtype), torch.randn(shape).to(dtype), torch.tensor(2.0)
    for pair in [(x, y), (x, y), (x.t(), y.t()), (x.t().contiguous(), y.t())]:
        found = STATISTIC(*pair, scale, numbers=(x.numel(),))
        assert {one.dtype for one in found} == {torch.promote_types(dtype, torch.float32)}
        assert_close([one.double() for one in found], exact(*pair, scale), rtol=1e-5, atol=1e-4)


def test_programs_walk_over_more_blocks_than_there_are_programs(backend, monkeypatch):
    if backend == "triton":
        from analognn.kernels.backends.cuda import launch

        start = launch.start
        monkeypatch.setattr(launch, "start", lambda kernel, programs, *rest: start(kernel, min(programs, 3), *rest))
    x, scale = torch.randn(11_111), torch.tensor(2.0)
    found = STATISTIC(x, x + 1, scale, numbers=(x.numel(),))
    assert_close([one.double() for one in found], exact(x, x + 1, scale), rtol=1e-5, atol=1e-3)


def test_nan_is_the_peak_and_nothing_has_none():
    x, one = torch.tensor([1.0, -torch.inf, torch.nan, 2.0]), torch.ones(())
    assert STATISTIC(x, x + 1, one, numbers=(1,))[1].isnan()
    assert STATISTIC(x[:2], x[:2] + 1, one, numbers=(1,))[1] == torch.inf
    assert STATISTIC(x[:0], x[:0] + 1, one, numbers=(1,)) == [0, 0, 1]


def test_an_update_is_written_in_place_and_counted():
    x, running = torch.ones(5), torch.tensor(2.0)
    for expected in 7, 12, 17:
        saved = (running * torch.ones((), requires_grad=True)).sum()
        STATISTIC(x, x + 1, running, numbers=(5,), update=True)
        assert running == expected
        with pytest.raises(RuntimeError, match="inplace"):
            saved.backward()


def test_without_a_reduction_the_results_are_like_the_first_tensor():
    x, unit = torch.randn(4, 6, dtype=torch.bfloat16, requires_grad=True).T, torch.rand(4) + 1
    signed, size = PAIR(x, unit)
    assert torch.equal(signed, (x / unit).bfloat16()) and torch.equal(size, signed.abs()) and not signed.requires_grad


def test_threads_do_not_share_their_sums(backend):
    def work(seed):
        x, scale = torch.full((200, 200), float(seed)), torch.tensor(1.0)
        return {STATISTIC(x, x + 1, scale, numbers=(1,))[2].item() for _ in range(100 if backend == "numba" else 1)}

    with ThreadPoolExecutor(1 if backend == "triton" else 3) as pool:  # the interpreter has one state
        assert list(pool.map(work, range(3))) == [{1}, {40_001}, {80_001}]
