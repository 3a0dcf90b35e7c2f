"""What a step costs, as a multiple of the digital step in the same run. Run it on an idle machine.

    pip install ".[benchmark]"
    pip install --no-deps aihwkit==1.1.0 aihwkit-lightning==2.1.0 scikit-learn
    python benchmarks/speed.py

A peer that is not installed is left out, and named.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import contenders
import torch
from contenders import ADAM, SGD
from tabulate import tabulate
from timing import interleave, memory_status, ratio
from torch import nn
from workloads import FAST_CROSSBAR, digital, ours, training_step, workload

import analognn as ann
from analognn.hardware import Crossbar, SignalChain

PEERS = {  # the package that each needs, and how it is built
    "hand-written": ("torch", contenders.by_hand),
    "AnalogVNN": ("analogvnn", partial(contenders.analogvnn, own_layers=True)),
    "AnalogVNN with torch's layers": ("analogvnn", contenders.analogvnn),
    "aihwkit": ("aihwkit", contenders.aihwkit),
    "aihwkit-lightning": ("aihwkit_lightning", contenders.aihwkit_lightning),
}
ANALOGVNN = ["AnalogVNN", "AnalogVNN with torch's layers"]
ROWS = {  # hardware, optimiser, models, peers
    "SignalChain()": (SignalChain(), ADAM, ["mlp", "cnn"], ["hand-written", *ANALOGVNN]),
    "Crossbar(read_noise=0, ir_drop=0)": (FAST_CROSSBAR, SGD, ["mlp", "cnn", "wide"], ["aihwkit", "aihwkit-lightning"]),
    "Crossbar()": (Crossbar(), SGD, ["cnn"], []),
    "No edits": (None, SGD, ["mlp", "resnet18"], []),
}


def training(options):
    missing = [name for name, (package, _) in PEERS.items() if importlib.util.find_spec(package) is None]
    table = []
    for label, (hardware, optimizer, models, peers) in ROWS.items():
        for model in (model for model in models if model in options.models):
            builds = {"digital": digital(optimizer), "analognn": ours(hardware, optimizer)}
            if isinstance(hardware, SignalChain) and model == "mlp":
                builds["stepwise"] = ours(hardware, optimizer, "stepwise")
                builds["own code"] = ours(hardware, optimizer, own_code=True)
            builds |= {name: PEERS[name][1] for name in peers if name not in missing and not options.alone}
            steps = {
                name: training_step(build, *workload(model, options.device), check=True)
                for name, build in builds.items()
            }
            times = interleave(steps, options.rounds * (5 if model == "mlp" else 1))  # its rounds are short and noisy
            base = times.pop("digital")
            row = {"hardware": label, "model": model, "digital, ms": f"{1e3 * statistics.median(base):.2f}"}
            table.append(row | {name: str(ratio(seconds, base)) for name, seconds in times.items()})
            for name in ANALOGVNN:
                if "stepwise" in times and name in times:
                    yield f"{name} over the stepwise engine, mlp: {ratio(times[name], times['stepwise'])}"
    yield tabulate(table, "keys", "github", disable_numparse=True)
    if missing and not options.alone:
        yield f"Not installed: {', '.join(missing)}"


def inference(options):
    model, x, _ = workload("cnn", options.device)
    net = ours(FAST_CROSSBAR, SGD)(model, x)[0].eval()
    ann.hardware.program(net)
    with torch.no_grad():
        times = interleave({"digital": partial(model, x), "analognn": partial(net, x)}, options.rounds)
    yield f"Inference on a programmed crossbar, cnn: {ratio(times['analognn'], times['digital'])}"


def growth(options):
    def step(batch, depth):
        model = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(256, 256), nn.GELU())))
        tensors = torch.rand(batch, 256), torch.randint(10, (batch,))
        return training_step(ours(SignalChain(), SGD), *(part.to(options.device) for part in (model, *tensors)))

    times = interleave({"base": step(512, 4), "batch": step(5120, 4), "depth": step(512, 40)}, options.rounds)
    for name in ("batch", "depth"):
        yield f"Ten times the {name}: {ratio(times[name], times['base'])}"


def _child(task, **environment):
    command = [sys.executable, __file__, "--child", task]
    return json.loads(subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True).stdout)


def memory(options):
    """What glibc keeps of freed memory differs from one process to the next, so these are medians of five."""

    def peaks(label):
        idle, loaded = zip(*(_child(label) for _ in range(5)), strict=True)
        return *map(statistics.median, (idle, loaded)), _child(label, MALLOC_MMAP_THRESHOLD_="65536")[1]

    base, table = peaks("digital"), []
    for label in ("SignalChain()", "Crossbar(read_noise=0, ir_drop=0)", "Crossbar()"):
        pairs = zip(peaks(label), base, strict=True)
        table.append(
            [label, *(f"{own / plain:.2f} ({own / 2**20:.0f} of {plain / 2**20:.0f} MiB)" for own, plain in pairs)]
        )
    yield tabulate(
        table, ["peak memory of cnn", "above idle", "libraries loaded", "and freed memory returned"], "github"
    )


def first_step(options):
    with tempfile.TemporaryDirectory() as cache:
        for state in ("an empty", "a warm"):
            yield f"First step of mlp with {state} kernel cache: {_child('first', ANALOGNN_CACHE_DIR=cache):.2f} s"


def _peak_memory(label):
    """Above a process that holds the model and the batch, and above one that has also run a tiny step. Linux only."""
    model, x, labels = workload("cnn")
    hardware, optimizer = (None, SGD) if label == "digital" else ROWS[label][:2]
    build = digital(SGD) if hardware is None else ours(hardware, SGD)
    optimizer(model.parameters())  # torch imports its compiler for the first one
    idle = memory_status("VmRSS")
    training_step(build, *workload("cnn", batch=2))()
    loaded = memory_status("VmRSS")
    step = training_step(build, model, x, labels)
    for _ in range(5):
        step()
    return [memory_status("VmHWM") - baseline for baseline in (idle, loaded)]


def _first_step():
    """From `convert` to the end of the first step, with everything that they import or compile."""
    model, x, labels = workload("mlp")
    ADAM(model.parameters())  # torch imports its compiler for the first one, as it does in digital training
    start = time.perf_counter()
    training_step(ours(SignalChain(), ADAM), model, x, labels)()
    return time.perf_counter() - start


PARTS = {part.__name__: part for part in (training, inference, growth, memory, first_step)}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--models", nargs="+", default=["mlp", "cnn", "wide", "resnet18"])
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--devices", nargs="+", default=["cpu", *["cuda"] * torch.cuda.is_available()])
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.child:
        print(_first_step() if options.child == "first" else _peak_memory(options.child))
        return
    for device in options.devices:
        options.device = device
        print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads. Median (quartiles).")
        for part in options.parts:
            if options.device == "cpu" or part not in ("memory", "first_step"):
                print(*PARTS[part](options), sep="\n", flush=True)


if __name__ == "__main__":
    main()
