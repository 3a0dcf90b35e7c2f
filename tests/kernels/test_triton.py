"""The Triton back end beyond its interpreter, which the other files use."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from analognn.kernels import Chain, normal, use_backend
from analognn.kernels.backends.kernel import kernel_for
from analognn.kernels.calculation import Calculation
from analognn.kernels.ir.expr import peak, total
from analognn.kernels.runtime.fused_op import fused_op_for
from tests.kernels.samples import Affine, Clip, Formula, Gauss, Round, Saturate, converter, with_gradients

triton = pytest.importorskip("triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Hopper:
    """As much of a driver as Triton needs to compile for sm_90."""

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def everything(x):
    smooth = x.exp() + x.expm1() + x.abs().log1p() + x.erf() + x.sin() + x.abs() ** 1.3 + x.abs().sqrt()
    return torch.where(~x.isnan(), smooth + x.trunc() + x.ceil() + torch.copysign(x, -x), x)


CASES = {
    "converter": (converter, torch.float32, False),
    "float64": (lambda: Chain(converter(), Formula(lambda x: x.exp() / x.abs().sqrt())), torch.float64, False),
    "operands": (lambda: Chain(Affine(), Saturate(), Round(), Clip()), torch.float32, True),
    "bfloat16": (converter, torch.bfloat16, False),
    "float16": (converter, torch.float16, False),
    "functions": (lambda: Chain(Formula(everything)), torch.float32, False),
}


def outcome(name, device="cpu", key=1):
    make, dtype, has_operands = CASES[name]
    chain, torch_seed = make().to(device), torch.Generator().manual_seed(0)
    x = torch.randn(2, 3, 4, 50, dtype=dtype, generator=torch_seed).to(device, memory_format=torch.channels_last)
    if not has_operands:
        return with_gradients(lambda x: chain.run(x, [key] * len(chain)), x)
    scale, bias = torch.rand(3, 1, 1, generator=torch_seed).to(device), torch.tensor(0.1).to(device)
    return with_gradients(lambda x, s, b: chain.run(x, [key] * len(chain), scale=s, bias=b), x, scale, bias)


@pytest.fixture
def for_hopper(monkeypatch, tmp_path):
    """Runs a function in the interpreter, and gives its result and what each of its launches compiles to for sm_90."""
    from analognn.kernels.backends.cuda import launch

    pytest.importorskip("triton", "3.6", reason="an older interpreter leaves the compiler of its process unusable")
    jitted, start, compilers, started = launch.jitted, launch.start, {}, []

    def noting(loop, access, interpreted):
        kernel = jitted(loop, access, interpreted)
        compilers.setdefault(kernel, jitted.__wrapped__(loop, access, False))
        return kernel

    monkeypatch.setattr(launch, "jitted", noting)
    monkeypatch.setattr(launch, "start", lambda *given: started.append(given) or start(*given))
    monkeypatch.setattr("analognn.kernels.backends.kernel._MAX_LAYOUTS", 0)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def run(function):
        started.clear()
        kernel_for.cache_clear()
        fused_op_for.cache_clear()
        with use_backend("triton"):
            result = function()
        with monkeypatch.context() as patch:
            patch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=Hopper()))
            patch.setattr("triton.compiler.compiler.driver", SimpleNamespace(active=Hopper()))
            return result, [
                compilers[kernel].warmup(*tensors, *arguments, grid=(1,), **launch.OPTIONS)
                for kernel, _, tensors, arguments in started
            ]

    return run


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_torch_and_compile_for_sm_90(name, for_hopper):
    actual, compiled = for_hopper(lambda: outcome(name))
    with use_backend("torch"):
        torch.testing.assert_close(actual, outcome(name), rtol=1e-4, atol=1e-4)
    assert len(compiled) == 2  # forward and backward
    for ptx in (one.asm["ptx"] for one in compiled if one.asm["cubin"]):
        assert ".target sm_90" in ptx
        assert name == "float64" or not any(inexact in ptx for inexact in ("fma.", "approx", "div.full"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_statistic_is_one_launch_that_compiles_for_sm_90(dtype, for_hopper):
    x, running = torch.randn(50, 70).to(dtype).T[::2], torch.ones((), dtype=dtype)
    both = Calculation(lambda x, running: (total(x * x), running + peak(x)))
    (squares, _), (compiled,) = for_hopper(lambda: both(x, running, update=True))
    assert squares.item() == pytest.approx(x.double().square().sum().item(), rel=1e-5)
    assert running == x.abs().max() + 1 and "acq_rel" in compiled.asm["ptx"]


def test_a_new_batch_size_key_setting_or_address_compiles_nothing(for_hopper):
    def step(batch, key, std, offset):
        x, scale = torch.randn(batch * 48 + offset)[offset:].view(batch, 3, 16), torch.rand(3, 1)
        chain = Chain(Affine(), Gauss(std), Clip())
        return with_gradients(lambda x: chain.run(x, [key] * 3, scale=scale, bias=0.5), x)

    compiled = [for_hopper(partial(step, *case))[1] for case in [(16, 1, 0.5, 0), (7, 16, 2.0, 1), (33, 99, 0.1, 4)]]
    assert [len({id(one) for one in kernels}) for kernels in zip(*compiled, strict=True)] == [1, 1]


def test_what_triton_lacks_in_float64_runs_on_torch():
    chain, x = Chain(Formula(torch.tanh)), torch.randn(5, dtype=torch.float64)
    with use_backend("triton"):
        assert torch.equal(chain(x), x.tanh())
        assert "no tanh in float64" in chain.describe()


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_a_gpu_agrees_with_the_cpu(name):
    torch.testing.assert_close(outcome(name, "cuda"), outcome(name), rtol=1e-4, atol=1e-4, check_device=False)
    assert torch.equal(normal((1 << 20,), 3, device="cuda").cpu(), normal((1 << 20,), 3))


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_step_waits_for_the_gpu():
    chain, x = Chain(Saturate(), Gauss(), Clip()).cuda(), torch.randn(1000, device="cuda", requires_grad=True)
    chain(x).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        chain(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert chain.describe().endswith("(fused, triton)")
