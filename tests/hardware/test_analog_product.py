"""The one autograd node of a chip's product, against torch's own layers."""

import copy

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import analognn as ann
from analognn.hardware import Crossbar, SignalChain
from analognn.kernels import use_backend

TILED = Crossbar.ideal(rows=5, out_bound=1e9)
chips = pytest.mark.parametrize("chip", [TILED, SignalChain.ideal()], ids=["crossbar", "chain"])
LAYERS = {
    "linear": (lambda: nn.Linear(12, 3), (2, 4, 12)),
    "one vector": (lambda: nn.Linear(12, 3), (12,)),
    "convolution": (lambda: nn.Conv2d(4, 6, 2, groups=2), (2, 4, 4, 4)),
    "transposed": (lambda: nn.ConvTranspose1d(4, 2, 3, stride=2, output_padding=1), (4, 5)),
}
layers = pytest.mark.parametrize("kind", LAYERS)


@pytest.fixture(autouse=True, scope="module")
def _uncompiled():
    with use_backend("torch"):
        yield


def both(kind, chip, dtype=torch.float64):
    make, shape = LAYERS[kind]
    layer, x = make().to(dtype), torch.randn(shape, dtype=dtype, requires_grad=True)
    return ann.convert(layer, chip, x), layer, x


def with_gradients(function, layer, x):
    y = function(x)
    return y, torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])


@settings(max_examples=150)
@given(st.data())
@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
def test_any_convolution_has_torchs_gradients_in_any_tiles(data):
    def sizes(low, high):
        return tuple(data.draw(st.lists(st.integers(low, high), min_size=dims, max_size=dims)))

    dims, groups, transposed = data.draw(st.tuples(st.integers(1, 3), st.integers(1, 2), st.booleans()))
    options = {"kernel_size": sizes(1, 3), "stride": sizes(1, 2), "dilation": sizes(1, 2), "groups": groups}
    options["padding"] = data.draw(st.sampled_from([0, 1] if transposed else [0, 1, "same", "valid"]))
    assume(options["padding"] != "same" or set(options["stride"]) == {1})
    kind = getattr(nn, f"Conv{'Transpose' if transposed else ''}{dims}d")
    layer = kind(groups * data.draw(st.integers(1, 3)), 2 * groups, **options).double()
    batch = data.draw(st.sampled_from([(), (2,)]))
    x = torch.randn(*batch, layer.in_channels, *[5] * dims, dtype=torch.float64, requires_grad=True)
    chip = data.draw(st.sampled_from([SignalChain.ideal(), *(TILED.replace(rows=rows) for rows in (2, 7, 9))]))
    assert_close(with_gradients(ann.convert(layer, chip, x), layer, x), with_gradients(layer, layer, x))


@chips
@layers
def test_every_chip_and_layer_kind_goes_through_the_node(kind, chip):
    net, _, x = both(kind, chip)
    y = net(x)  # older versions of torch forget a node's name with its tensor
    pending, names = [y.grad_fn], []
    while pending:
        names.append((node := pending.pop()).name())
        pending += [other for other, _ in node.next_functions if other is not None]
    assert "_AnalogProductBackward" in names
    assert not [name for name in names if "mm" in name.lower() or "Convolution" in name]


@chips
@layers
@pytest.mark.filterwarnings("ignore:.torch.jit.script. is deprecated")
def test_second_batched_and_forward_derivatives_are_torchs(kind, chip):
    net, layer, x = both(kind, chip)
    wrt, results = [x, *layer.parameters()], []
    seeds, tangent = torch.randn(3, *layer(x).shape, dtype=x.dtype), torch.randn_like(x)
    ann.hardware.calibrate(net, [x])
    for function in net, layer:
        y = function(x)
        batched = torch.autograd.grad(y, wrt, seeds, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y.sin().sum(), wrt, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), wrt)
        results.append((batched, second, torch.func.vjp(function, x.detach())[1](seeds[0])))
        results[-1] += (torch.func.jvp(function, (x.detach(),), (tangent,)),)
        results[-1] += (torch.func.vmap(function)(torch.stack([x, tangent]).detach()),)
    assert_close(*results)


@layers
@pytest.mark.parametrize("chip", [Crossbar.ideal(), SignalChain.ideal()], ids=["crossbar", "chain"])
def test_under_autocast_the_gradients_are_the_digital_ones(kind, chip):
    net, layer, x = both(kind, chip, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = with_gradients(net, layer, x), with_gradients(layer, layer, x)
    assert_close(actual, expected, rtol=0.02, atol=0.02)


@chips
@layers
def test_frozen_weights_still_pass_a_gradient(kind, chip):
    net, layer, x = both(kind, chip)
    layer.requires_grad_(False)
    assert_close(*(torch.autograd.grad(function(x).sin().sum(), x) for function in (net, layer)))


@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_an_input_with_too_many_channels_is_refused_and_not_cut(kind):
    net, layer, x = both(kind, TILED)
    (mapped,) = ann.graph.converted_layers(net)
    wide = torch.cat([x, x], mapped.product.channel_dim)
    with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied|channels"):
        mapped.module(wide, mapped.product.to_matrix(layer.weight), None, mapped.product)


def test_an_ideal_chip_gives_every_bit_of_a_wide_layer():
    layer, x = nn.Linear(1300, 7), torch.randn(9, 1300)
    assert torch.equal(ann.convert(layer, Crossbar.ideal(), x)(x), layer(x))


def test_complex_weights_have_torchs_gradients():
    layer, x = nn.Linear(4, 3, dtype=torch.cfloat), torch.randn(5, 4, dtype=torch.cfloat)
    twin = copy.deepcopy(layer)
    for function in ann.convert(layer, SignalChain.ideal(), x), twin:
        function(x).abs().sum().backward()
    assert_close(layer.weight.grad, twin.weight.grad)


def test_an_empty_batch_of_sequences_has_a_gradient():
    net, _, x = both("linear", TILED)
    assert torch.autograd.grad(net(x[:0]).sum(), x)[0].count_nonzero() == 0
