import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from analognn.cli import main
from analognn.kernels import use_backend

NETS = '''
import os
import time

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook


def small(shape, classes, width=16, fault="none"):
    """Dropout and batch norm make it depend on the generator and on buffers."""
    if fault == "raise":
        raise KeyError("no such part")
    if fault == "crash":
        os._exit(7)
    print("a model may print")
    with open("built.log", "a") as log:
        print(os.getpid(), torch.get_num_threads(), file=log)
    layers = nn.Linear(shape[0] * shape[1] * shape[2], width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(width, classes))


def fixed(inputs=64, outputs=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs))


class Faulty(nn.Linear):
    def __init__(self, fault):
        super().__init__(64, 10)
        self.fault = fault

    def forward(self, x):
        assert self.fault != "always", "too\\nsmall"
        if self.fault == "training" and self.training and torch.is_grad_enabled():
            raise IndexError("no such row")
        scores = super().forward(x.flatten(1))
        return scores.squeeze() if self.fault == "squeeze" else scores


def text():
    return "no model"


steps = 0


def gate(*_):
    """The first process to take HOLD_AT_STEP steps says who it is, and waits to be killed."""
    global steps
    steps += 1
    if steps == int(os.environ["HOLD_AT_STEP"]):
        try:
            os.mkdir("holder")
        except FileExistsError:
            return
        with open("holder/ids", "w") as file:
            print(os.getpid(), os.getppid(), file=file)
        os.rename("holder/ids", "held")
        time.sleep(600)


if "HOLD_AT_STEP" in os.environ:
    register_optimizer_step_post_hook(gate)
'''


@dataclass
class Result:
    status: int
    out: str
    err: str

    def refused(self, *words, status=2):
        assert self.status == status, self.out + self.err
        assert "Traceback" not in self.err
        assert self.err.count("Error:") == 1
        for word in words:
            assert word in self.err


class Study:
    """A user's working folder, with their own models in nets.py."""

    def __init__(self, capsys):
        self.capsys, self.processes = capsys, []

    def __call__(self, *arguments):
        self.capsys.readouterr()
        return Result(main(list(map(str, arguments))), *self.capsys.readouterr())

    def train(self, toml, *flags, out="run"):
        Path("e.toml").write_text(toml)
        return self("train", "e.toml", "--out", out, *flags)

    def finish(self, toml, *flags, out="run"):
        result = self.train(toml, *flags, out=out)
        assert result.status == 0, result.err
        return self.metrics(out)

    def metrics(self, out="run"):
        return json.loads(Path(out, "metrics.json").read_text())

    def weights(self, out="run"):
        return torch.load(Path(out, "checkpoint.pt"), weights_only=True)["network"]

    def same_weights(self, a, b):
        a, b = self.weights(a), self.weights(b)
        return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)

    def spawn(self, module, *arguments, **environment):
        with open("children.log", "ab") as log:
            command = [sys.executable, "-m", module, *map(str, arguments)]
            self.processes.append(subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log))
        return self.processes[-1]

    def wait_for(self, condition):
        deadline = time.monotonic() + 600
        while not condition():
            alive = any(process.poll() is None for process in self.processes)
            assert (alive or condition()) and time.monotonic() < deadline, Path("children.log").read_text()
            time.sleep(0.05)

    def held(self):
        """The process that waits at the gate, and its parent."""
        self.wait_for(Path("held").exists)
        return tuple(map(int, Path("held").read_text().split()))


@pytest.fixture
def study(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    # The same arithmetic here and in child processes, so that their weights can be compared exactly.
    for name, value in {"OMP_NUM_THREADS": "1", "ANALOGNN_BACKEND": "torch", "CUDA_VISIBLE_DEVICES": ""}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    Path("nets.py").write_text(NETS)
    study = Study(capsys)
    with use_backend("torch"):
        yield study
    for process in study.processes:
        process.kill()
        process.wait()
    torch.set_num_threads(threads)
    sys.modules.pop("nets", None)


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    def refuse(*_, **__):
        raise OSError("no network in tests")

    monkeypatch.setattr("urllib.request.urlopen", refuse)
