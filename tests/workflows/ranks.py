"""Running a function of a test module in two real processes, which meet over Gloo on the loopback interface."""

import importlib
import os
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from torch import distributed


def on_two_ranks(function, folder):
    """Each rank's `function(rank, folder)`."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", __name__, function.__module__, function.__name__, str(folder)]
    processes = [subprocess.Popen([*command, r], cwd=Path(__file__).parents[2], env=environment) for r in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


def outcome(function, *args):
    """None, or the traceback as text, so that one case's failure does not hide the others'."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", category=UserWarning, module="analognn|tests")
            warnings.filterwarnings("ignore", "On its chip, this network is far|.*clip_sigma=1.5 cuts")
            function(*args)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()


if __name__ == "__main__":
    module, name, folder, rank = sys.argv[1:]
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=int(rank), world_size=2)
    torch.save(getattr(importlib.import_module(module), name)(int(rank), Path(folder)), f"{folder}/{rank}.pt")
    distributed.destroy_process_group()
