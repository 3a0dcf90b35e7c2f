"""`analognn check`, and that it notices a machine that is wrong."""

from functools import partial

import pytest
import torch

import analognn as ann
from analognn.check import cases, compare, run
from analognn.cli import main
from analognn.kernels.backends.cpu import launch
from analognn.kernels.backends.kernel import kernel_for
from analognn.kernels.runtime.fused_op import fused_op_for

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _default_backend(monkeypatch):
    monkeypatch.delenv("ANALOGNN_BACKEND", raising=False)


def test_this_machine_passes(capsys, monkeypatch):
    monkeypatch.setattr(run, "_ROUNDS", 1)
    assert main(["check"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(" ok") >= 3 * len(cases.EFFECTS | cases.CHIPS) and printed.count("times digital") == 3
    assert f"torch {torch.__version__.partition('+')[0]}" in printed
    assert f"Back end: {'triton' if torch.cuda.is_available() else 'numba'}" in printed


def test_every_effect_and_chip_has_a_case():
    public = [getattr(module, name) for module in (ann.nn, ann.precision, ann.hardware) for name in module.__all__]
    classes = [one for one in public if isinstance(one, type)]
    effects = {one.__name__ for one in classes if issubclass(one, ann.nn.Elementwise)} - {"Elementwise"}
    chips = {one.__name__ for one in classes if issubclass(one, ann.hardware.Description) and hasattr(one, "build")}
    assert effects <= cases.EFFECTS.keys() and len(chips) > 3 and chips <= cases.CHIPS.keys()


@pytest.fixture
def faulty(monkeypatch):
    """Gives the fused loops other keys or numbers."""

    def forget():
        kernel_for.cache_clear()
        fused_op_for.cache_clear()

    def install(change):
        build = launch.build

        def broken(loop):
            prepare = build(loop)
            return lambda like: partial(changed, prepare(like))

        def changed(run, tensors, *rest):
            run(tensors, *change(*rest))

        monkeypatch.setattr(launch, "build", broken)
        forget()

    yield install
    forget()


@pytest.mark.parametrize("dtype", compare.DTYPES)
def test_other_noise_is_noticed(dtype, faulty):
    faulty(lambda numbers, keys: (numbers, [key ^ 1 << 40 for key in keys]))
    assert "of the result is wrong" in compare.compare(cases.EFFECTS["GaussianNoise"], CPU, dtype, False).failure
    for name in "SignalChain", "Crossbar":
        assert "off by" in compare.compare(cases.CHIPS[name], CPU, dtype, True).failure


def test_a_kernel_that_fails_to_build_fails_the_check(faulty, capsys, monkeypatch):
    faulty(lambda *_: 1 / 0)
    monkeypatch.setattr(run, "CHIPS", {})
    monkeypatch.setattr(run, "EFFECTS", {"Clamp": cases.EFFECTS["Clamp"]})
    assert main(["check", "--device", "cpu"]) == 1
    printed = capsys.readouterr()
    assert "FAILED" in printed.out and "ZeroDivisionError" in printed.out and "do not trust" in printed.err


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_a_device_that_cannot_be_used_is_named(device, capsys):
    assert main(["check", "--device", device]) == 2
    assert f'--device "{device}" cannot be used' in capsys.readouterr().err
