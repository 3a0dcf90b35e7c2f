"""What a step costs, as a multiple of the digital step in the same run. Run it on an idle machine.

    pip install ".[benchmark]"
    pip install --no-deps aihwkit==1.1.0 aihwkit-lightning==2.1.0 scikit-learn
    python benchmarks/speed.py --data-dir DATA

DATA holds MNIST and CIFAR-10. A peer that is not installed is left out, and named. The language models need
transformers.
"""

import argparse
import ctypes
import gc
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import contenders
import torch
from contenders import ADAM, SGD
from tabulate import tabulate
from timing import interleave, memory_status, ratio
from torch import nn
from workloads import FAST_CROSSBAR, digital, gpt2, ours, training_step, warmed_up, workload

import analognn as ann
from analognn.hardware import Crossbar, MZIMesh, RingBank, SignalChain

PEERS = {  # the package that each needs, and how it is built
    "hand-written": ("torch", contenders.by_hand),
    "AnalogVNN": ("analogvnn", partial(contenders.analogvnn, own_layers=True)),
    "AnalogVNN with torch's layers": ("analogvnn", contenders.analogvnn),
    "aihwkit": ("aihwkit", contenders.aihwkit),
    "aihwkit-lightning": ("aihwkit_lightning", contenders.aihwkit_lightning),
}
FAST = "Crossbar(read_noise=0, ir_drop=0)"
ANALOGVNN = ["AnalogVNN", "AnalogVNN with torch's layers"]
ROWS = {  # hardware, optimiser, models, peers
    "SignalChain()": (SignalChain(), ADAM, ["mlp", "cnn"], ["hand-written", *ANALOGVNN]),
    "SignalChain(autorange=True)": (SignalChain(autorange=True), ADAM, ["mlp"], []),
    FAST: (FAST_CROSSBAR, SGD, ["mlp", "wide"], ["aihwkit", "aihwkit-lightning"]),
    "Crossbar()": (Crossbar(), ADAM, ["mlp", "cnn"], []),
    "RingBank()": (RingBank(), ADAM, ["mlp"], []),
    "MZIMesh()": (MZIMesh(), ADAM, ["mlp", "cnn"], []),
    "No edits": (None, SGD, ["mlp", "resnet18"], []),
}
CROSSBARS = {label: ROWS[label][0] for label in (FAST, "Crossbar()")}
TOKENS = 32  # that are generated, after a prompt of 8


def training(options):
    missing = [name for name, (package, _) in PEERS.items() if importlib.util.find_spec(package) is None]
    table = []
    for label, (hardware, optimizer, models, peers) in ROWS.items():
        for model in (model for model in models if model in options.models):
            builds = {"digital": digital(optimizer), "analognn": ours(hardware, optimizer)}
            if label == "SignalChain()" and model == "mlp":
                builds["stepwise"] = ours(hardware, optimizer, "stepwise")
                builds["own code"] = ours(hardware, optimizer, own_code=True)
            builds |= {name: PEERS[name][1] for name in peers if name not in missing and not options.alone}
            steps = {
                name: training_step(build, *workload(model, options.device, data_dir=options.data_dir), check=True)
                for name, build in builds.items()
            }
            warmed_up(steps["analognn"], hardware)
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


def _evaluating(model, hardware, x, **options):
    net = ann.convert(model, hardware, x, **options).eval()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "On its chip, this network is far")  # as an untrained one may be
        ann.hardware.calibrate(net, [x])
    return net


@torch.no_grad()
def inference(options):
    model, x, _ = workload("cnn", options.device, data_dir=options.data_dir)
    calls = {label: partial(_evaluating(model.eval(), chip, x), x) for label, chip in CROSSBARS.items()}
    times = interleave({"digital": partial(model, x)} | calls, options.rounds)
    for label in calls:
        yield f"Inference of cnn on {label}: {ratio(times[label], times['digital'])}"


def _generate(net, prompt, tokens=TOKENS):
    mask = torch.ones_like(prompt)
    return net.generate(prompt, attention_mask=mask, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)


@torch.no_grad()
def generation(options):
    """Every layer is on the chip, the head too."""
    model, prompt = gpt2(4, options.device), torch.arange(8, device=options.device)[None]
    nets = {"digital": model} | {label: _evaluating(model, chip, prompt) for label, chip in CROSSBARS.items()}
    times = interleave({name: partial(_generate, net, prompt) for name, net in nets.items()}, -(-options.rounds // 3))
    yield f"Cached generation by GPT-2, digital: {1e3 * statistics.median(times['digital']) / TOKENS:.1f} ms a token"
    for label in CROSSBARS:
        yield f"The same on {label}: {ratio(times[label], times['digital'])}"


def recurrent(options):
    """The digital LSTM is one fused operation, while a chip is given each of its 40 products in turn."""
    model, x = nn.LSTM(128, 128).to(options.device), torch.randn(20, 32, 128, device=options.device)
    nets = {"digital": model} | {label: ann.convert(model, ROWS[label][0], x) for label in ("Crossbar()", "MZIMesh()")}
    optimizers = {name: ADAM(net.parameters()) for name, net in nets.items()}

    def step(name):
        optimizers[name].zero_grad()
        nets[name].train()(x)[0].square().mean().backward()
        optimizers[name].step()

    @torch.no_grad()
    def evaluate(name):
        nets[name].eval()(x)

    warmed_up(partial(step, "Crossbar()"), Crossbar())
    for work, call in ("A training step", step), ("Inference", evaluate):
        times = interleave({name: partial(call, name) for name in nets}, options.rounds)
        base = times.pop("digital")
        yield from (f"{work} of an LSTM on {label}: {ratio(seconds, base)}" for label, seconds in times.items())


def _job(kind, scale):
    """Each grows `scale` times in multiply-adds. Programming is part of it, but for the training steps."""
    torch.manual_seed(0)
    if kind == "width":
        model = nn.Sequential(nn.Linear(512, 1024 * scale), nn.GELU(), nn.Linear(1024 * scale, 512))
        return training_step(ours(Crossbar(), ADAM), model, torch.randn(256, 512), torch.randint(512, (256,)))
    if kind == "sequence length":
        model, x = nn.LSTM(128, 128), torch.randn(20 * scale, 32, 128)
        net = ann.convert(model, Crossbar(), x)
        return lambda: net(x)[0].sum().backward()
    model, x, _ = workload("mlp")
    net = _evaluating(model, Crossbar(), x)
    measure = partial(ann.hardware.evaluate_chips, ages=[0, 86_400], progress=False)
    return partial(measure, net, lambda net: net(x).mean(), chips=2 * scale)


def growth(options):
    table = []
    for kind in "width", "sequence length", "number of chips":
        times = interleave({scale: _job(kind, scale) for scale in (1, 10)}, -(-options.rounds // 3))
        small, large = (_child("job", kind, scale, MALLOC_MMAP_THRESHOLD_="65536") for scale in (1, 10))
        table.append([kind, ratio(times[10], times[1]), f"{large / small:.1f} ({large / 2**20:.0f} MiB)"])
    yield tabulate(table, ["Crossbar() at ten times the", "time", "peak memory"], "github")


def _child(*task, **environment):
    command = [sys.executable, __file__, "--child", json.dumps(task)]
    return json.loads(subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True).stdout)


def memory(options):
    """What glibc keeps of freed memory differs from one process to the next, so these are medians of three."""
    table = []
    for work in "inference", "an AdamW step", "inference after drift, with the head on the chip":
        plain, own = (statistics.median(_child("peak", work, one) for _ in range(3)) for one in (False, True))
        table.append([work, f"{own / plain:.2f} ({own / 2**20:.0f} of {plain / 2**20:.0f} MiB)"])
    yield tabulate(table, ["distilgpt2 on Crossbar()", "peak memory above idle, times digital"], "github")


def first_step(options):
    with tempfile.TemporaryDirectory() as cache:
        for state in ("an empty", "a warm"):
            yield f"First step of mlp with {state} kernel cache: {_child('first', ANALOGNN_CACHE_DIR=cache):.2f} s"


def _peak_memory(work, on_chip):
    """With the model, above a process that has only imported the libraries. Linux only."""
    gpt2(1, n_embd=12, vocab_size=8, bos_token_id=0, eos_token_id=0), ADAM([torch.ones(1)])
    idle = memory_status("VmRSS")
    net, tokens = gpt2(6, use_cache=False), torch.randint(50_000, (4, 128))
    if on_chip:
        net = _evaluating(net, Crossbar(), tokens, skip=None if "head" in work else "lm_head")
        ann.hardware.drift(net, 86_400 * ("drift" in work))
    optimizer = torch.optim.AdamW(net.parameters())
    for _ in range(2):
        if work == "an AdamW step":
            optimizer.zero_grad()
            net.train()(tokens, labels=tokens).loss.backward()
            optimizer.step()
        else:
            with torch.no_grad():
                net(tokens)
    return memory_status("VmHWM") - idle


def _job_memory(kind, scale):
    """Above a process that has compiled the kernels and freed what that took."""
    _job(kind, 1)()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the small job would fit into what glibc has kept, and seem to need nothing
    idle = memory_status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    for job in [_job(kind, scale)] * 2:
        job()
    return memory_status("VmHWM") - idle


def _first_step():
    """From `convert` to the end of the first step, with everything that they import or compile."""
    model, x, labels = workload("mlp")
    ADAM(model.parameters())  # torch imports its compiler for the first one, as it does in digital training
    start = time.perf_counter()
    training_step(ours(SignalChain(), ADAM), model, x, labels)()
    return time.perf_counter() - start


PARTS = {part.__name__: part for part in (training, inference, generation, recurrent, growth, memory, first_step)}
CHILDREN = {"first": _first_step, "peak": _peak_memory, "job": _job_memory}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--models", nargs="+", default=["mlp", "cnn", "wide", "resnet18"])
    parser.add_argument("--data-dir", help="without it, the images are the package's digits, enlarged")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--devices", nargs="+", default=["cpu", *["cuda"] * torch.cuda.is_available()])
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.child:
        task, *arguments = json.loads(options.child)
        print(CHILDREN[task](*arguments))
        return
    for device in options.devices:
        options.device = device
        print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads. Median (quartiles).")
        for part in options.parts:
            if options.device == "cpu" or part not in ("growth", "memory", "first_step"):
                print(*PARTS[part](options), sep="\n", flush=True)


if __name__ == "__main__":
    main()
