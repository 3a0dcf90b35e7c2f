"""The Triton back end beyond its interpreter, which the other files use."""

import pytest
import torch

from analognn.kernels import Chain, normal, use_backend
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


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_torch_and_compile_for_sm_90(name, monkeypatch, tmp_path):
    from triton.runtime.interpreter import GridExecutor

    from analognn.kernels.backends.cuda import launch

    launches = []
    interpret = GridExecutor.__call__
    monkeypatch.setattr(GridExecutor, "__call__", lambda self, *args: launches.append(args) or interpret(self, *args))
    loops = []
    describe = launch.describe
    monkeypatch.setattr(
        launch, "describe", lambda loop, t: loops.append((loop, describe(loop, t)[0])) or describe(loop, t)
    )
    monkeypatch.setattr("analognn.kernels.backends.kernel._MAX_LAYOUTS", 0)
    with use_backend("triton"):
        actual = outcome(name)
    with use_backend("torch"):
        torch.testing.assert_close(actual, outcome(name), rtol=1e-4, atol=1e-4)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", Hopper())
    assert len(loops) == len(launches) == 2  # forward and backward
    for (loop, access), arguments in zip(loops, launches, strict=True):
        kernel = launch.jitted.__wrapped__(loop, access, False)
        compiled = kernel.warmup(*arguments, grid=(1,), **launch.OPTIONS)
        assert compiled.asm["cubin"] and ".target sm_90" in compiled.asm["ptx"]
        if loop.dtype == torch.float32:
            assert not any(inexact in compiled.asm["ptx"] for inexact in ("fma.", "approx", "div.full"))
        first, count = len(loop.inputs + loop.outputs), loop.numbers + 2 * loop.keys
        for value in (1, 16, -7):
            other = [*arguments[:first], *[value] * count, *arguments[first + count :]]
            assert kernel.warmup(*other, grid=(1,), **launch.OPTIONS) is compiled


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
