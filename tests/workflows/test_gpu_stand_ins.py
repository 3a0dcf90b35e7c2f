"""What a GPU changes, tried with stand-ins where there is none: graphs, memory, TF32 and waiting."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import analognn as ann
from analognn._torch_private import TransparentMode, without_function_modes
from analognn.check.on_gpu import RandomGain
from analognn.graph.runtime import full_precision, readings
from analognn.hardware import Crossbar, CrossbarArray, MZIMesh, SignalChain
from analognn.kernels import context, noise_scope, use_backend
from analognn.kernels.backends import kernel
from analognn.kernels.backends.cpu import launch as cpu_launch
from analognn.kernels.rng import draws, keys


def layers(count=2):
    return nn.Sequential(*(nn.Linear(6, 6) for _ in range(count)))


X = torch.randn(5, 6, generator=torch.Generator().manual_seed(1))


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it notes the work that is sent to the device, and repeats that on the same memory."""

    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket is not torch.ops.aten.random_ and isinstance(result, torch.Tensor) and not func.is_view:
            self.work.append(lambda: result.detach().copy_(func(*args, **(kwargs or {}))))
        return result

    @torch.no_grad()
    def replay(self):
        for operation in self.work:
            operation()


@pytest.fixture
def capturing(monkeypatch):
    def begin():
        monkeypatch.setattr(context, "is_capturing", lambda: True)
        monkeypatch.setattr(keys, "_fresh_words", lambda: torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32))

    return begin


@pytest.mark.parametrize("fixed", [False, True])
def test_each_replay_of_a_network_has_fresh_noise_unless_the_key_is_fixed(fixed, capturing):
    net = ann.convert(layers(), SignalChain(), X)
    net.splice(ann.after("1"), ann.nn.GaussianNoise(0.3))
    net(X)
    capturing()
    with Graph() as graph, torch.no_grad(), ann.graph.introspect.key_in_force(3 if fixed else None):
        y = net(X)
    replays = torch.stack([graph.replay() or y.clone() for _ in range(40)])
    assert replays.std(0).mean().item() == pytest.approx(0 if fixed else 0.305, abs=0.02)


def test_fused_kernels_read_the_fresh_key_in_both_passes(capturing, monkeypatch):
    launch = pytest.importorskip("analognn.kernels.backends.cuda.launch")
    effect, x, started, start = RandomGain(), torch.ones(3000).requires_grad_(), [], launch.start
    monkeypatch.setattr(launch, "start", lambda *given: started.append(given) or start(*given))
    capturing()
    with use_backend("triton"), noise_scope(key := keys.next_key()):
        (grad,) = torch.autograd.grad(y := effect(x), x, torch.ones(3000))
    first = y.detach().clone()
    key.fresh.random_()
    for given in started:
        start(*given)
    assert (y - first).std().item() == pytest.approx(0.1 * 2**0.5, rel=0.1)
    torch.testing.assert_close(grad, y.detach())
    with use_backend("torch"), noise_scope(key):
        torch.testing.assert_close(effect(x), y)


@pytest.mark.parametrize(
    ("chip", "words"), [(Crossbar(), "seed, age"), (MZIMesh(), "seed, age"), (SignalChain(autorange=True), "gains")]
)
def test_a_chip_that_needs_python_refuses_to_be_captured(chip, words, capturing):
    net = ann.convert(layers(), chip, X)
    capturing()
    with pytest.raises(ann.GraphError, match=f'"0" cannot be captured in a CUDA graph.*{words}'):
        net(X)


def test_recomputed_noise_refuses_to_be_captured(capturing):
    capturing()
    y = torch.utils.checkpoint.checkpoint(
        nn.Sequential(RandomGain(), nn.Tanh()), X.clone().requires_grad_(), use_reentrant=False
    )
    with pytest.raises(RuntimeError, match="Turn checkpointing off"):
        y.sum().backward()


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("Triton Error [CUDA]: out of memory"), MemoryError()]
)
def test_running_out_of_memory_is_raised_and_the_kernel_stays(error, monkeypatch):
    chain, x = ann.nn.Chain(ann.nn.Clamp()), torch.randn(3, 17, len(str(error)) + 2)
    chain(X)
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(cpu_launch.layout, "describe", lambda *_: (_ for _ in ()).throw(error))
        chain(x)
    assert torch.equal(chain(x), x.clamp(-1, 1)) and chain.describe().endswith("(fused, numba)")


def test_a_default_device_leaves_noise_fused(monkeypatch):
    net, expected = ann.convert(layers(), Crossbar(), X).eval(), ann.kernels.normal((9,), 4)
    monkeypatch.setattr(draws, "_with_torch", None)
    before = len(kernel.failures)
    with torch.device("cpu"):
        assert torch.equal(ann.kernels.normal((9,), 4), expected)
        net(X)
    assert "unfused" not in str(net.schedule) and len(kernel.failures) == before


def tf32_is_on():
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(torch.backends, "fp32_precision"):
        return matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    return matmul.allow_tf32, cudnn.allow_tf32


@pytest.mark.filterwarnings("ignore:Please use the new API")
def test_tf32_is_off_for_a_chips_products_and_then_as_it_was(monkeypatch):
    seen = []

    class Looking(CrossbarArray):
        def forward(self, *arguments):
            seen.append(tf32_is_on())
            if len(seen) == 3:
                raise ZeroDivisionError
            return super().forward(*arguments)

    class Chip(Crossbar):
        def build_array(self):
            return Looking(self)

    net = ann.convert(layers(), Chip(), X)
    monkeypatch.setattr(full_precision, "_CPU", full_precision._CUDA)
    torch.set_float32_matmul_precision("high")
    try:
        net(X)
        with pytest.raises(ZeroDivisionError):
            net(X)
        assert seen == [(False, False)] * 3 and tf32_is_on() == (True, True)
        assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


class Waits(TransparentMode):
    """Counts the operations that bring a value to the host."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket is torch.ops.aten.equal or (
            func.overloadpacket is torch.ops.aten._local_scalar_dense and not args[0].is_floating_point()
        )
        with without_function_modes():
            return func(*args, **(kwargs or {}))


@pytest.fixture
def waits(monkeypatch):
    """Of one call. Reads of a range's value are left out: they are shortcuts that only the CPU takes."""
    monkeypatch.setattr(readings, "makes_the_host_wait", lambda tensor: True)
    tolist = torch.Tensor.tolist

    def count(net):
        with monkeypatch.context() as patch, Waits() as mode, torch.no_grad():
            patch.setattr(torch.Tensor, "tolist", lambda t: setattr(mode, "count", mode.count + 1) or tolist(t))
            net(X)
        return mode.count

    return count


@pytest.mark.parametrize("state", ["new", "calibrated", "adapted", "own code"])
def test_evaluation_waits_no_more_often_for_more_layers(state, waits):
    counts = []
    for depth in 2, 6:
        net = ann.convert(layers(depth), Crossbar(), X).eval()
        if state != "new":
            ann.hardware.calibrate(net, [X])
        for layer in ann.graph.api.converted_layers(net) if state == "adapted" else ():
            layer.module.set_corrections(corrections := ann.hardware.adaptation.Adaptation(scale=torch.rand(6) + 1))
            corrections.measure(layer.module, layer.product, gain=torch.ones(6), offset=torch.zeros(6))
        if state == "own code":
            net.source.register_forward_hook(lambda *_: None)
        counts.append([waits(net) for _ in range(3)])
    assert counts[0][0] < counts[1][0] and counts[0][2] == counts[1][2] <= 4  # one is the draw of the call's key


CHANGES = {
    "in place": lambda net: net.source[1].weight.detach().mul_(2),
    "through data": lambda net: net.source[1].weight.data.mul_(2),
    "other memory": lambda net: setattr(net.source[1].weight, "data", 2 * net.source[1].weight.data),
    "as a result": lambda net: net.source[1].register_forward_pre_hook(
        lambda m, _: torch.mul(m.weight.data, 2, out=m.weight.data).numel() and None
    ),
    "range": lambda net: ann.hardware.calibrate(net, [X / 4]),
    "within the call": lambda net: net.source[1].register_forward_pre_hook(
        lambda m, _: m.weight.detach().mul_(2).numel() and None
    ),
    "through data within the call": lambda net: net.source[1].register_forward_pre_hook(
        lambda m, _: m.weight.data.mul_(2).numel() and None
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_answers_that_were_fetched_together_miss_no_change(change, monkeypatch):
    results, first = [], ann.convert(layers(), Crossbar(), X).eval()
    first.source.register_forward_hook(_nothing)
    for batched in False, True:
        monkeypatch.setattr(readings, "makes_the_host_wait", lambda tensor, batched=batched: batched)
        net = copy.deepcopy(first)
        with ann.noise_key(1), torch.no_grad():
            outputs = [net(X) for _ in range(3)]
            CHANGES[change](net)
            results.append(outputs + [net(X) for _ in range(3)])
    assert not torch.equal(results[0][2], results[0][3])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def _nothing(*_):
    pass


def test_data_parallel_says_what_to_do():
    with pytest.raises(ann.GraphError, match=r"Trainer.*torchrun.*CUDA_VISIBLE_DEVICES=0"):
        ann.record(layers(), X)._replicate_for_data_parallel()
