"""Importing and installing."""

import importlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import traceback
import zipfile
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

IMPORT = """
import sys, torch
from torch.optim import optimizer

def state():
    owners = torch, torch.Tensor, torch.nn.Module, torch.nn.functional, torch.optim.Optimizer
    attributes = {(owner, name): id(value) for owner in owners for name, value in vars(owner).items()}
    hooks = len(optimizer._global_optimizer_post_hooks)
    return attributes, torch.get_rng_state().tolist(), torch.get_num_threads(), hooks

before = state()
import analognn
analognn.convert, analognn.hardware, analognn.nn, analognn.precision
assert state() == before
loaded = {"numba", "llvmlite", "torchvision", "tensorboard", "triton", "zenoh", "matplotlib"} & set(sys.modules)
assert not loaded, loaded
"""


def test_the_import_loads_nothing_heavy_and_changes_nothing_in_torch():
    result = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


BARE = """
import sys
sys.modules.update(dict.fromkeys(["pydantic", "tomli_w", "graphviz"]))
import analognn as ann, analognn.check.run, torch

data = ann.experiment.load_data("digits")
net = ann.convert(ann.experiment.build_model("mlp", data.shape), ann.hardware.SignalChain(), torch.ones(2, *data.shape))
with ann.kernels.use_backend("torch"):
    ann.experiment.fit(net, data, 1, progress=False)
    ann.analysis.diagnose(net, torch.sum, torch.ones(2, *data.shape))
"""


def test_the_library_trains_without_what_only_files_and_pictures_need():
    result = subprocess.run([sys.executable, "-c", BARE], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_a_torch_without_a_private_name_is_refused_by_that_name(monkeypatch):
    import torch

    from analognn import _torch_private

    source = Path(_torch_private.__file__).read_text("utf-8")
    used = set(re.findall(r"\btorch\.((?:\w+\.)*_\w+(?:\.\w+)*)", source.partition("def is_plain_eager")[2]))
    listed = _torch_private.NEEDED.split()
    unlisted = {name for name in used if not any(one.startswith(name) or name.startswith(one) for one in listed)}
    assert unlisted == {
        "_C.__file__",
        "_C._dynamo.guards.TensorGuards",
        "distributed._composable.contract",
        "distributed._composable_state",
    }
    monkeypatch.delattr(torch._C, "_has_storage")
    with pytest.raises(ImportError, match=r"torch\._C\._has_storage, which torch .* does not have"):
        runpy.run_path(_torch_private.__file__)


def test_effects_stay_right_without_torchs_fast_check(monkeypatch):
    import torch

    import analognn as ann

    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    effect, x = ann.nn.Clamp(), torch.linspace(-2, 2, 8).requires_grad_()
    for _ in range(4):
        assert torch.autograd.grad(effect(x).sum(), x)[0].tolist() == [0, 0, 1, 1, 1, 1, 0, 0]


def test_a_wheel_trains_and_reports_from_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "-wnx", "-o", tmp_path, ROOT], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site/analognn/py.typed").exists()
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    where = subprocess.check_output([sys.executable, "-c", "import analognn; print(analognn.__file__)"], **outside)
    assert Path(where.decode()).is_relative_to(tmp_path)
    for command in ["train", "--epochs", "3", "--out", "run"], ["report", "run"]:
        subprocess.run([sys.executable, "-m", "analognn", *command], check=True, **outside)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["test_accuracy"] > 0.7
    assert ("<g id=" in (tmp_path / "run/report.html").read_text()) or not shutil.which("dot")


def test_no_folder_is_crowded_and_no_class_name_is_used_twice():
    files = list((ROOT / "analognn").rglob("*.py"))
    assert max(Counter(file.parent for file in files).values()) <= 16
    classes = Counter(name for file in files for name in re.findall(r"^class (\w+)", file.read_text("utf-8"), re.M))
    assert [name for name, count in classes.items() if count > 1] == []


def test_every_moved_module_leads_to_its_new_home():
    from analognn._moved import MOVED

    for old, (home, renamed) in MOVED.items():
        stand_in, module = (importlib.import_module(f"analognn.{name}") for name in (old, home))
        assert all(getattr(stand_in, name) is getattr(module, new) for name, new in renamed.items())


def test_a_traceback_shows_the_generated_line_and_its_node():
    import torch

    import analognn as ann

    class Failing(torch.nn.Module):
        def forward(self, x):
            return x * (1 / len(x.nonzero()))

    net = ann.record(torch.nn.Sequential(torch.nn.Tanh()), torch.ones(2))
    net.splice(ann.after("0"), Failing())
    with pytest.raises(ZeroDivisionError) as caught:
        net(torch.zeros(2))
    (frame,) = [frame for frame in traceback.extract_tb(caught.tb) if frame.filename.startswith("<analognn")]
    assert "after(0)[0] Failing" in frame.line
