"""Shapes, strides, dtypes and threads."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from analognn.kernels import Chain, use_backend
from analognn.kernels.backends.cpu import threads
from analognn.kernels.reductions import row_peaks
from tests.kernels.samples import Affine, Clip, Gauss, converter, with_gradients

CHAIN = Chain(Affine(), Gauss(), Clip(2.0))


def run(x, scale, bias):
    return with_gradients(lambda x, scale, bias: CHAIN.run(x, [1, 2, 3], scale=scale, bias=bias), x, scale, bias)


def assert_equals_torch(x, scale, bias):
    y, *grads = run(x, scale, bias)
    assert "(fused" in CHAIN.describe()
    with use_backend("torch"):
        expected, *expected_grads = run(x.contiguous(), scale.contiguous(), bias.contiguous())
    assert torch.equal(y, expected)
    torch.testing.assert_close(grads, expected_grads, rtol=1e-4, atol=1e-3)


@st.composite
def strided(draw, shape):
    """A tensor of this shape whose axes are permuted, and sometimes have gaps or no stride at all."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, 0])) for _ in shape]
    tensor = torch.randn([max(shape[axis] * steps[axis], 1) + (steps[axis] == 2) for axis in order])
    tensor = tensor.permute([order.index(axis) for axis in range(len(shape))])
    return tensor[tuple(slice(1, None, 2) if step == 2 else slice(None) for step in steps)].expand(shape)


@st.composite
def cases(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 7, 12]), min_size=1, max_size=4))
    tensors = [draw(strided(shape))]
    for _ in range(2):
        own = [draw(st.sampled_from([1, size])) for size in shape[draw(st.integers(0, len(shape) - 1)) :]]
        tensors.append(draw(strided(own)))
    return tensors


@given(cases())
@settings(max_examples=150)
def test_any_strides_and_broadcasts_equal_torch(case):
    assert_equals_torch(*case)


@given(cases())
@settings(max_examples=25)
def test_any_strides_and_broadcasts_equal_torch_on_triton(case):
    pytest.importorskip("triton")
    with use_backend("triton"):
        assert_equals_torch(*case)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("operand", [(), (5, 1, 1), (1, 5, 9, 31), (31,), (3, 5, 9, 31)])
def test_the_usual_operands_equal_torch_and_keep_the_layout(operand, channels_last, fused):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.randn(3, 5, 9, 31).contiguous(memory_format=layout)
    assert_equals_torch(x, torch.randn(operand), torch.randn(operand))
    y, grad = run(x, torch.randn(operand), torch.randn(operand))[:2]
    assert y.stride() == grad.stride() == x.stride()


def test_without_openmp_threads_of_our_own_share_a_large_loop(monkeypatch):
    """As on Windows."""
    case, shares = (torch.randn(1500, 1000), torch.randn(1000), torch.randn(())), []
    expected = *run(*case), case[0].abs().amax(1, keepdim=True).repeat(5, 1)
    monkeypatch.setattr(threads, "_openmp", lambda: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    submit = threads._pool().submit
    monkeypatch.setattr(threads._pool(), "submit", lambda *job: shares.append(job) or submit(*job))
    torch.testing.assert_close((*run(*case), row_peaks(case[0].repeat(5, 1), 0.0)), expected, rtol=0, atol=0)
    assert len(shares) >= 5  # two for the forward pass, two for the peaks, and the backward pass's


@pytest.mark.parametrize(("shape", "operand"), [((700, 300), (300,)), ((700, 300), (700, 1)), ((210_001,), ())])
def test_the_thread_count_changes_no_bit(shape, operand):
    case = torch.randn(shape), torch.randn(operand), torch.randn(operand)
    before, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(run(*case))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)
    exact = with_gradients(lambda *c: (c[0] * c[1] + c[2]) * (results[0][0].abs() < 2), *(t.double() for t in case))
    torch.testing.assert_close(results[0][1:], [grad.float() for grad in exact[1:]], rtol=1e-5, atol=1e-4)


def test_a_reduced_gradient_needs_no_tensor_of_full_size():
    x, scale = torch.randn(512, 512), torch.randn(512, requires_grad=True)
    y, upstream = CHAIN(x, scale=scale, bias=0.0), torch.ones(512, 512)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        y.backward(upstream)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= x.nbytes // 8


@pytest.mark.parametrize("shape", [(), (0,), (4, 0, 2), (1,)])
def test_empty_and_scalar_inputs(shape):
    x = torch.full(shape, 0.4)
    y, grad = with_gradients(lambda x: converter().run(x, [1, 2, 3]), x)
    with use_backend("torch"):
        torch.testing.assert_close([y, grad], with_gradients(lambda x: converter().run(x, [1, 2, 3]), x))
    assert y.shape == shape


def test_float64_is_exact_and_has_the_noise_of_float32(fused):
    x = torch.randn(2000, dtype=torch.float64)
    actual = with_gradients(lambda x: converter().run(x, [1, 2, 3]), x)
    with use_backend("torch"):
        torch.testing.assert_close(actual, with_gradients(lambda x: converter().run(x, [1, 2, 3]), x), rtol=0, atol=0)
        torch.testing.assert_close(actual[0].float(), converter().run(x.float(), [1, 2, 3]))


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_are_computed_in_float32(dtype, backend):
    x = torch.randn(2000).to(dtype)
    with use_backend(backend):
        y, grad = with_gradients(lambda x: converter().run(x, [1, 2, 3]), x)
    assert y.dtype == grad.dtype == dtype
    assert torch.equal(y, converter().run(x.float(), [1, 2, 3]).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_kernel_loads_every_half_value_and_rounds_as_torch_does(dtype, fused):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    # The products are exact ties, values just beside those, numbers below the normal range, and overflows.
    for factor in (1.0, 1.5, 1.0 + 2**-9, 0.33, 2.0**-12, 700.0)[: None if fused == "numba" else 2]:
        actual, expected = Affine()(every, scale=factor, bias=-0.0), (every.float() * factor).to(dtype)
        assert torch.equal(actual.isnan(), expected.isnan())
        assert torch.equal(*(one.nan_to_num(1, torch.inf, -torch.inf).view(torch.int16) for one in (actual, expected)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_inputs_and_operands_need_no_copy_in_float32(dtype, fused):
    case = torch.randn(9, 300).to(dtype).T, torch.randn(9).to(dtype), torch.randn(()).to(dtype)
    y, *grads = run(*case)
    expected, *expected_grads = run(*(tensor.float() for tensor in case))
    assert torch.equal(y, expected.to(dtype))
    torch.testing.assert_close(grads, [grad.to(dtype) for grad in expected_grads], rtol=0.02, atol=0.1)
    with torch.profiler.profile(acc_events=True) as profile:
        CHAIN(case[0], scale=case[1], bias=case[2])
    assert "aten::_to_copy" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_operands_of_other_dtypes_are_converted(backend):
    x, scale = torch.randn(4, 3), torch.randn(3, dtype=torch.float64, requires_grad=True)
    with use_backend(backend):
        for _ in range(3):
            y = Affine()(x, scale=scale, bias=torch.tensor([1, 2, 3]))
    torch.testing.assert_close(y, x * scale.float() + torch.tensor([1, 2, 3]))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), scale)[0], x.sum(0).double(), rtol=1e-5, atol=1e-5)


def test_an_operand_that_enlarges_the_result_runs_unfused():
    chain, x, scale = Chain(Affine()), torch.randn(4, 1), torch.randn(3)
    assert torch.equal(chain(x, scale=scale, bias=1.0), x * scale + 1)
    assert "(3,) does not fit" in chain.describe()
    with pytest.raises(RuntimeError, match="must match"):
        chain(torch.randn(4, 2), scale=scale, bias=1.0)


def test_complex_lazy_and_meta_tensors_go_to_torch():
    z = torch.randn(5, dtype=torch.complex64)
    assert torch.equal(Affine()(z, scale=2.0, bias=1.0), z * 2 + 1)
    assert torch.equal(Clip()(z.conj().imag), (-z.imag).clamp(-1, 1))
    assert converter()(torch.empty(3, 4, device="meta")).shape == (3, 4)
