"""What a programmed chip keeps, and how it is programmed, change no number and never go stale."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import analognn as ann
from analognn.graph import converted_layers
from analognn.graph.runtime import readings
from analognn.hardware import Crossbar, CrossbarArray, ReRAM, fingerprint
from analognn.hardware.crossbar import driving, programming
from analognn.kernels import use_backend
from analognn.kernels.reductions import digest_of, same_bits


@given(st.integers(4096, 9000), st.sampled_from([torch.float32, torch.bfloat16, torch.float64]), st.data())
def test_any_change_of_one_bit_or_of_two_places_changes_the_digest(size, dtype, data):
    x = torch.randn(size).to(dtype)
    flipped, swapped, places = x.clone(), x.clone(), st.integers(0, size - 1)
    flipped.view(torch.uint8)[data.draw(st.integers(0, x.nbytes - 1))] ^= 1 << data.draw(st.integers(0, 7))
    first, second = data.draw(places), data.draw(places)
    swapped[[first, second]] = x[[second, first]]
    assert digest_of(x) == digest_of(x.clone()) != digest_of(flipped)
    assert (digest_of(swapped) == digest_of(x)) == torch.equal(swapped, x)
    assert same_bits(x, x.clone()) and not same_bits(x, flipped)


def test_a_digest_sees_layout_and_only_the_elements_of_a_view_at_any_thread_count():
    x, threads = torch.randn(600, 600), torch.get_num_threads()
    before = digest_of(x), digest_of(x[:, :300])
    assert digest_of(x.T) != before[0] != digest_of(-x)
    torch.set_num_threads(3)
    try:
        assert digest_of(x) == before[0]
    finally:
        torch.set_num_threads(threads)
    x[:, 300:] = 0
    assert digest_of(x[:, :300]) == before[1]


def test_a_fingerprint_is_the_standard_hash_of_the_whole_matrix(monkeypatch):
    monkeypatch.setattr(fingerprint, "_SLAB", 1000)
    for x in [torch.randn(90, 70).T] * 2 + [torch.randn(70, 90), torch.randn(5)]:
        expected = hashlib.blake2b(x.contiguous().numpy().tobytes(), digest_size=7).digest()
        assert fingerprint.fingerprint_of(x) == int.from_bytes(expected)


def output(net, x):
    with ann.noise_key(1), torch.no_grad():
        return net(x)


def programmed(model, x, chip=None):
    net = ann.convert(model, chip or Crossbar(rows=40), x).eval()
    ann.hardware.program(net, 3)
    return net


@pytest.mark.parametrize(
    "chip",
    [
        Crossbar(rows=40, cols=24, stuck_on=0.01),
        Crossbar(rows=40, device=ReRAM(), weight_bits=7, slices=2, mapping="offset"),
    ],
    ids=["PCM", "sliced ReRAM"],
)
def test_programming_in_slabs_changes_no_number(chip, monkeypatch):
    model, x, found = nn.Sequential(nn.Linear(70, 90)), torch.randn(4, 70), []
    for slab in 10**6, 600:
        monkeypatch.setattr(programming, "_SLAB", slab)
        ann.hardware.drift(net := programmed(model, x, chip), 86_400)
        found.append([ann.explain(net, None, x).value(ann.on_chip("0", "weights")), ann.hardware.cost(net, x).energy])
    assert torch.allclose(found[0][0], found[1][0], atol=1e-7)
    assert found[0][1] == pytest.approx(found[1][1], rel=1e-6, abs=0)


def test_weights_in_half_precision_are_programmed_in_single_and_rounded_once():
    model, x, found = nn.Sequential(nn.Linear(70, 90)).bfloat16(), torch.randn(4, 70), []
    for dtype in torch.bfloat16, torch.float32:
        ann.hardware.drift(net := programmed(model.to(dtype), x.to(dtype)), 86_400)
        (layer,) = converted_layers(net)
        found.append(layer.module.programmed(layer.product.read(), layer.product).slices[0][0])
    assert torch.equal(found[0], found[1].bfloat16())


def test_an_array_that_was_swapped_in_derives_its_columns_in_every_call():
    class Counting(CrossbarArray):
        def columns(self, *arguments):
            calls.append(1)
            return super().columns(*arguments)

    class Chip(Crossbar):
        def build_array(self):
            return Counting(self)

    calls = []
    net = programmed(nn.Sequential(nn.Linear(8, 4)), x := torch.randn(1, 8), Chip())
    output(net, x), output(net, x)
    assert len(calls) == 2


@pytest.mark.parametrize("change", ["data", "numpy", "drift", "splice", "setting"])
def test_what_is_kept_for_a_few_vectors_follows_every_change(change, monkeypatch):
    def changed(net):
        if change in ("data", "numpy"):
            weight = net[0].weight
            (weight.data if change == "data" else weight.detach().numpy())[3, :30] = 0.5
        elif change == "drift":
            ann.hardware.drift(net, 1e6)
        elif change == "splice":
            net.splice(ann.on_chip("0", "weights"), ann.nn.Clamp(-0.1, 0.1))
        else:
            ann.hardware.configure(net, read_noise=0.2, on_off_ratio=3.0)
        return net

    def fresh():
        torch.manual_seed(0)
        return programmed(nn.Sequential(nn.Linear(70, 90)), x, Crossbar(rows=40, adc_bits=None, ir_drop=50))

    x = torch.randn(2, 70)
    first = output(net := fresh(), x)
    assert torch.equal(output(net, x), first)
    found = output(changed(net), x)
    monkeypatch.setattr(driving, "_FEW", 0)
    assert torch.equal(found, output(changed(fresh()), x)) and not torch.equal(found, first)


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(70, 70, bias=False)

    def forward(self, x):
        return self.layer(x)

    def generate(self, x, between):
        results = []
        for step in range(4):
            results.append(self(x))
            between(self.layer.weight, step)
        return results


WRITES = {
    "in place": lambda weight: weight.zero_(),
    "data": lambda weight: weight.data.zero_(),
    "out": lambda weight: torch.mul(weight, 0, out=weight.data),
    "init": lambda weight: nn.init.constant_(weight.data, 0),
    "foreach": lambda weight: torch._foreach_zero_([weight.data]),
    "assigned": lambda weight: setattr(weight, "data", torch.zeros_like(weight)),
    "numpy": lambda weight: weight.detach().numpy().fill(0),
}


@pytest.mark.parametrize("way", WRITES)
def test_generate_checks_the_weights_at_both_ends_and_after_a_write(way, monkeypatch):
    net, calls = programmed(Writer(), x := torch.randn(1, 70), Crossbar(out_noise=0.0)), []
    with torch.no_grad():
        net(x)
        monkeypatch.setattr(readings, "digest_of", lambda tensor: calls.append(1) or digest_of(tensor))
        net.generate(x, lambda weight, step: None)
        assert len(calls) == 2
        results = net.generate(x, lambda weight, step: WRITES[way](weight) if step == 1 else None)
    assert [bool(one.abs().max() > 0.01) for one in results] == [True, True, False, False]


@pytest.mark.parametrize("way", ["earlier array", "thread"])
def test_generate_refuses_its_result_after_a_write_that_it_could_not_see(way):
    net = programmed(Writer(), x := torch.randn(1, 70), Crossbar(out_noise=0.0))
    array = net.layer.weight.detach().numpy()

    def write(weight, step):
        if step == 1 and way == "thread":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(WRITES["data"], weight).result()
        elif step == 1:
            array.fill(0)

    with torch.no_grad():
        with pytest.raises(ann.GraphError, match=r"A weight changed during generate\(\)"):
            net.generate(x, write)
        assert all(one.abs().max() < 0.01 for one in net.generate(x, write))


def test_a_chip_that_was_programmed_on_one_back_end_serves_another():
    net = programmed(nn.Sequential(nn.Linear(70, 90)), x := torch.randn(2, 70))
    ann.hardware.drift(net, 1e6)
    expected = output(net, x)
    with use_backend("torch"):
        assert torch.allclose(output(net, x), expected, atol=0.05) and net.state_dict()["analog.hardware.0.age"] == 1e6
