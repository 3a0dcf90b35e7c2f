"""Compiled kernels on disk, and what happens when one cannot be built."""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from analognn.kernels import Chain, use_backend
from analognn.kernels.backends import disk_cache, kernel
from analognn.kernels.backends.cpu import launch, native
from analognn.kernels.runtime.fused_op import FusedOp
from tests.kernels.samples import Formula, Gauss, with_gradients

SCRIPT = """
import os, signal, sys
import torch
from analognn.kernels import normal
assert not {"numba", "llvmlite", "triton"} & set(sys.modules)
torch.set_num_threads(2)
torch.ones(1 << 20).sum()
threads = lambda: len(os.listdir("/proc/self/task")) if os.path.isdir("/proc/self/task") else 0
before = threads()
expected = normal((1 << 20,), 1).numpy()
assert "numba" not in sys.modules and "llvmlite" in sys.modules
assert threads() == before
if (child := os.fork()) == 0:
    signal.alarm(30)
    os._exit(int((normal((1 << 20,), 1).numpy() != expected).any()))
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANALOGNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_warm_process_needs_no_numba_starts_no_threads_and_can_fork(folder, monkeypatch):
    from analognn.kernels.rng.draws import _LOOPS

    monkeypatch.setattr(native, "_loaded", {})
    launch.build(_LOOPS["normal"])
    assert len(list(folder.iterdir())) == 2  # the driver and the loop
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, cwd=Path(__file__).parents[2], timeout=300)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:50] + b"?" + data[51:]]
)
def test_a_damaged_entry_is_a_miss(folder, damage):
    disk_cache.write("a", bytes(100))
    assert disk_cache.read("a") == bytes(100)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert disk_cache.read("a") is None
    disk_cache.write("a", b"new")
    assert disk_cache.read("a") == b"new"


def test_an_entry_under_another_name_is_a_miss(folder):
    disk_cache.write("a", b"code")
    (folder / "a.kernel").rename(folder / "b.kernel")
    assert disk_cache.read("b") is None


def test_kernels_run_when_the_cache_cannot_be_written(folder):
    folder.write_text("a file where the folder should be")
    chain, x = Chain(Formula(lambda x: (x - 1).abs() * x - x)), torch.randn(9)
    assert torch.equal(chain(x), (x - 1).abs() * x - x)
    assert "(fused" in chain.describe()


def test_contending_writers_never_leave_half_an_entry(folder):
    contents = [bytes([i]) * 200_000 for i in range(4)]

    def work(content):
        for _ in range(20):
            disk_cache.write("a", content)
            assert disk_cache.read("a") in contents

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, contents))
    assert [path.name for path in folder.iterdir()] == ["a.kernel"]


@pytest.mark.parametrize("when", ["build", "launch"])
def test_a_kernel_that_fails_warns_once_and_gives_the_result_of_torch(when, monkeypatch):
    def fail(*args):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(launch, "build", fail if when == "build" else lambda loop: fail)
    monkeypatch.setattr(kernel, "_warned", set())
    monkeypatch.setattr("analognn.kernels.runtime.fused_op.kernel_for", kernel.Kernel)
    monkeypatch.setattr("analognn.kernels.runtime.variant.fused_op_for", functools.cache(FusedOp))
    chain, x = Chain(Gauss(), Formula(lambda x: x.clamp(-1, 1) * x)), torch.randn(50)
    with pytest.warns(RuntimeWarning, match="no compiler") as warnings:
        results = [with_gradients(lambda x: chain.run(x, [1, 2]), x) for _ in range(3)]
    assert len(warnings) == 1
    assert "failed to build" in chain.describe()
    with use_backend("torch"):
        torch.testing.assert_close(results, [with_gradients(lambda x: chain.run(x, [1, 2]), x)] * 3)


def test_the_key_follows_numba_s_version_and_its_processor(monkeypatch):
    from analognn.kernels.backends.cpu import native

    keys = {native._fingerprint.__wrapped__()}
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    keys.add(native._fingerprint.__wrapped__())
    monkeypatch.setattr(native.metadata, "version", lambda name: "9.9")
    assert len(keys | {native._fingerprint.__wrapped__()}) == 3


def test_a_processor_whose_features_cannot_be_listed_goes_by_its_name(monkeypatch):
    from analognn.kernels.backends.cpu import native

    def as_on_apple_silicon():
        raise RuntimeError("failed to get host cpu features.")

    monkeypatch.setattr(native.llvm, "get_host_cpu_features", as_on_apple_silicon)
    monkeypatch.setattr(native, "_processor", native._processor.__wrapped__)
    assert native._processor() == (native.llvm.get_host_cpu_name(), "") and native.target_machine().triple
