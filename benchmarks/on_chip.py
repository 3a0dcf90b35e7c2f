"""Accuracy and speed of training on the chip, beside plain torch, and beside aihwkit where that is installed.

python benchmarks/on_chip.py --data-dir DATA

A sigmoid network of 784-256-128-10 learns the first 10,000 MNIST images for 3 epochs, by SGD at a rate of 0.5 in
batches of 10. The contenders take turns of 50 steps on one thread, and each turn's CPU time is set against torch's.

aihwkit 1.1.0 does not work with the newest torch. This makes an environment for both, from the project's folder:

micromamba create -y -p ENV -c conda-forge python=3.11 'pytorch=2.10.0=cpu*' numpy scipy pip tqdm requests
ENV/bin/pip install --no-deps --only-binary=:all: aihwkit==1.1.0 .
ENV/bin/pip install numba networkx safetensors tabulate pillow matplotlib filelock
"""

import argparse
import importlib.util
import statistics
import time
from functools import partial

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from tabulate import tabulate
from timing import ratio
from torch import nn

import analognn as ann
from analognn.hardware import AGAD, ConstantStep, MixedPrecision, PulsedCrossbar, PulsedSGD, SoftBounds, TikiTaka, TTv2

LR, BATCH, TURN = 0.5, 10, 50
DIGITAL = "Floating point"
ASYMMETRIC = SoftBounds(step=0.02, bound=1.0)
METHODS = {
    "fine": ("SGD, fine constant step", ConstantStep(step=0.001, bound=0.6), PulsedSGD()),
    "coarse": ("SGD, coarse constant step", ConstantStep(step=0.02, bound=1.0), PulsedSGD()),
    "sgd": ("SGD, asymmetric", ASYMMETRIC, PulsedSGD()),
    "mixed": ("Mixed precision", ASYMMETRIC, MixedPrecision()),
    "tiki-taka": ("Tiki-Taka", ASYMMETRIC, TikiTaka()),
    "ttv2": ("TTv2", ASYMMETRIC, TTv2()),
    "chopped": ("Chopped TTv2", ASYMMETRIC, TTv2(chopping=0.1)),
    "agad": ("AGAD", ASYMMETRIC, AGAD()),
}


def digital(model, example, seed):
    return model, torch.optim.SGD(model.parameters(), lr=LR)


def ours(method, model, example, seed):
    net = ann.convert(model, PulsedCrossbar(*METHODS[method][1:]), example)
    ann.hardware.program(net, seed)
    return digital(net, example, seed)


def aihwkit(method, model, example, seed):
    from aihwkit.nn.conversion import convert_to_analog
    from aihwkit.optim import AnalogSGD
    from aihwkit.simulator import configs

    seeded, coarse = {"construction_seed": seed + 1}, {"dw_min": 0.02, "w_max": 1.0, "w_min": -1.0}
    soft = configs.SoftBoundsReferenceDevice(**coarse, mult_noise=True, subtract_symmetry_point=True, **seeded)
    two = {"unit_cell_devices": [soft, soft], "units_in_mbatch": False, "transfer_every": 1, **seeded}
    buffered = two | {"fast_lr": 0.05, "transfer_lr": 1.0, "auto_scale": True, "auto_granularity": 5000.0}
    device = {
        "fine": partial(configs.ConstantStepDevice, **seeded),
        "coarse": partial(configs.ConstantStepDevice, **coarse, **seeded),
        "sgd": lambda: soft,
        "mixed": partial(configs.MixedPrecisionCompound, device=soft, **seeded),
        "tiki-taka": partial(configs.TransferCompound, **two, gamma=0.0, fast_lr=2.0, transfer_lr=0.1),
        "ttv2": partial(configs.ChoppedTransferCompound, **buffered, in_chop_prob=0.0),
        "chopped": partial(configs.ChoppedTransferCompound, **buffered, in_chop_prob=0.1),
        "agad": partial(configs.DynamicTransferCompound, **buffered, in_chop_prob=0.1),
    }[method]()
    kinds = {"mixed": configs.DigitalRankUpdateRPUConfig} | dict.fromkeys(
        ("fine", "coarse", "sgd"), configs.SingleRPUConfig
    )
    config = kinds.get(method, configs.UnitCellRPUConfig)(device=device)
    config.mapping.max_input_size = config.mapping.max_output_size = 0
    net = convert_to_analog(model, config)
    return net, AnalogSGD(net.parameters(), lr=LR)


class Contender:
    """It has a generator of its own, so that its result does not depend on who else runs."""

    def __init__(self, build, example, seed):
        torch.manual_seed(seed)
        layers = nn.Linear(example.shape[1], 256), nn.Sigmoid(), nn.Linear(256, 128), nn.Sigmoid(), nn.Linear(128, 10)
        self.net, self.optimizer = build(nn.Sequential(*layers), example, seed)
        self.generator, self.seconds, self.accuracies = torch.get_rng_state(), [], []

    def train(self, batches):
        torch.set_rng_state(self.generator)
        start = time.process_time()
        for x, labels in batches:
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.net(x), labels).backward()
            self.optimizer.step()
        self.seconds.append((time.process_time() - start) / len(batches))
        self.generator = torch.get_rng_state()

    def test(self, x, labels):
        torch.set_rng_state(self.generator)
        with torch.no_grad():
            self.accuracies.append(100 * (self.net.eval()(x).argmax(1) == labels).float().mean().item())
        self.net.train()


def race(builders, train, test, epochs, decay, seed):
    contenders = {name: Contender(build, train[0][:BATCH], seed) for name, build in builders.items()}
    order = torch.Generator().manual_seed(seed)
    for _ in range(epochs):
        for turn in torch.randperm(len(train[0]), generator=order).split(BATCH * TURN):
            batches = [(train[0][rows], train[1][rows]) for rows in turn.split(BATCH)]
            for contender in contenders.values():
                contender.train(batches)
        for contender in contenders.values():
            contender.test(*test)
            for group in contender.optimizer.param_groups:
                group["lr"] *= decay
    return contenders


def plot(runs, path):
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    for name in runs[0]:
        errors = 100 - torch.tensor([run[name].accuracies for run in runs])
        epochs = range(1, errors.shape[1] + 1)
        axes.plot(epochs, errors.mean(0), marker=".", label=name)
        axes.fill_between(epochs, errors.amin(0), errors.amax(0), alpha=0.2)
    axes.set(xlabel="Epoch", ylabel="Test error, %", yscale="log")
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 3, 5)), major_formatter="{x:g}")
    axes.minorticks_off()
    axes.locator_params("x", integer=True)
    axes.legend()
    figure.savefig(path, dpi=100)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="mnist")
    parser.add_argument("--data-dir")
    parser.add_argument("--images", type=int, default=10_000, help="to train on, from the first")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--decay", type=float, default=1.0, help="a factor on the learning rate after each epoch")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--plot", help="a file for the curves of the test error")
    options = parser.parse_args(argv)

    data = ann.experiment.load_data(options.data, options.data_dir)
    train, test = ((x.flatten(1), labels) for x, labels in (data.train[: options.images], data.test[:]))
    builders = {DIGITAL: digital}
    for method in options.methods:
        builders[METHODS[method][0]] = partial(ours, method)
        if importlib.util.find_spec("aihwkit"):
            builders[f"{METHODS[method][0]}, in aihwkit"] = partial(aihwkit, method)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    runs = [race(builders, train, test, options.epochs, options.decay, seed) for seed in range(options.seeds)]
    torch.set_num_threads(threads)

    rows, seconds = [], {name: [one for run in runs for one in run[name].seconds] for name in builders}
    for name in builders:
        final = [run[name].accuracies[-1] for run in runs]
        each = ", ".join(f"{one:.2f}" for one in final)
        rows.append([name, each, f"{statistics.mean(final):.2f}", ratio(seconds[name], seconds[DIGITAL])])
    print(
        tabulate(rows, ["", "Test accuracy by seed, %", "Mean", "Step, times torch's"], "github", disable_numparse=True)
    )
    print(f"Torch {torch.__version__} takes {1000 * statistics.median(seconds[DIGITAL]):.2f} ms for a step.")
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
