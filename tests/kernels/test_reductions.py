import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from analognn.kernels import reductions, use_backend
from analognn.kernels.backends import kernel
from analognn.kernels.backends.cpu import launch
from analognn.kernels.reductions import row_peaks

dtypes = st.sampled_from([torch.float32, torch.float64])
ODD = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0, 1e-40])


def normal(seed, *shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


@given(st.integers(1, 300), st.integers(1, 4), st.integers(1, 200), dtypes, st.integers(0, 99))
def test_peaks_are_those_of_torch(rows, parts, length, dtype, seed):
    x = normal(seed, rows, parts, length, dtype=dtype)
    x[0] = 0
    x[-1, -1, seed % length] = ODD[seed % len(ODD)]
    peaks = x.abs().amax(-1, keepdim=True).clamp_min(1e-12)
    torch.testing.assert_close(row_peaks(x, 1e-12), peaks, rtol=0, atol=0, equal_nan=True)


def test_what_a_reduction_cannot_read_is_declined():
    x = normal(0, 4, 4)
    for other in x.T, x.half(), x[:0], x.to("meta"), x.to_sparse(), torch._neg_view(x):
        assert row_peaks(other, 0.0) is None
    with use_backend("torch"):
        assert row_peaks(x, 0.0) is None


def test_a_routine_that_fails_to_build_warns_and_declines(monkeypatch):
    monkeypatch.setattr("analognn.kernels.backends.cpu.native.address_of", lambda *_: 1 / 0)
    monkeypatch.setattr(reductions, "_routine", reductions._routine.__wrapped__)
    monkeypatch.setattr(launch, "row_peaks", launch.row_peaks.__wrapped__)
    monkeypatch.setattr(kernel, "_warned", set())
    with pytest.warns(RuntimeWarning, match="failed to build.*ZeroDivisionError"):
        assert row_peaks(torch.ones(2, 2), 0.0) is None


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(
    ("rows", "inner", "columns", "size"), [(4, 32, 16, 16), (133, 37, 21, 5), (1, 3, 1, 16), (0, 4, 3, 2)]
)
def test_block_squares_are_the_squares_of_each_blocks_product(rows, inner, columns, size, backend):
    lefts, rights = [torch.randn(inner, rows).T for _ in range(2)], [torch.randn(3, inner, columns) for _ in range(2)]
    expected = sum(
        (left[:, start : start + size].double() @ right[:, start : start + size].double()) ** 2
        for left, right in zip(lefts, rights, strict=True)
        for start in range(0, inner, size)
    )
    with use_backend(backend):
        torch.testing.assert_close(reductions.block_squares(lefts, rights, size), expected.float())
