"""Compare one model's accuracy on six chips: two signal chains, two crossbars and two photonic cores.

    python examples/compare_chips.py --data mnist --data-dir DATA

The model is trained digitally. It is tested on each chip as it is, and again after fine-tuning with that chip's errors.
docs/hardware.md introduces the chips.
"""

import argparse
import copy
import statistics

import torch
from matplotlib.figure import Figure

import analognn as ann
from analognn.experiment import build_model, evaluate, fit, load_data
from analognn.hardware import Crossbar, MZIMesh, ReRAM, RingBank, SignalChain, calibrate, evaluate_chips

CHIPS = {
    "SignalChain()": SignalChain(),
    "SignalChain(autorange=True)": SignalChain(autorange=True),
    "Crossbar()": Crossbar(),
    "Crossbar(device=ReRAM())": Crossbar(device=ReRAM()),
    "MZIMesh()": MZIMesh(),
    "RingBank()": RingBank(),
}


def accuracy(net, data, chips):
    """The accuracy in percent on several newly programmed chips, as its mean and its standard deviation."""
    rows = evaluate_chips(net, lambda net: evaluate(net, data.test, 1000), chips=chips)
    values = [100 * row["value"] for row in rows]
    return statistics.mean(values), statistics.pstdev(values)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="digits", help="digits, mnist, cifar10 or another data set")
    parser.add_argument("--data-dir", help="where the data is, or is downloaded to")
    parser.add_argument("--epochs", type=int, default=10, help="epochs of digital training")
    parser.add_argument("--tuning-epochs", type=int, default=1, help="epochs of fine-tuning on each kind of chip")
    parser.add_argument("--chips", type=int, default=5, help="simulated chips of each kind to test on")
    parser.add_argument("--out", default="compare_chips.png", help="the picture to write")
    options = parser.parse_args(argv)

    data = load_data(options.data, options.data_dir)
    torch.manual_seed(0)
    model = build_model("mlp", data.shape)
    fit(model, data, options.epochs)
    baseline = 100 * evaluate(model, data.test)
    print(f"digital: {baseline:.2f}%")

    converted, tuned = [], []
    for name, chip in CHIPS.items():
        net = ann.convert(copy.deepcopy(model), chip, data.example)
        calibrate(net, [data.train[:1000][0]])
        converted.append(accuracy(net, data, options.chips))
        fit(net, data, options.tuning_epochs, lr=1e-3)
        tuned.append(accuracy(net, data, options.chips))
        print(f"{name}: {converted[-1][0]:.2f}% as converted, {tuned[-1][0]:.2f}% after fine-tuning")

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.axvline(baseline, color="grey", linewidth=1, label="digital, no chip")
    for label, results, shift, style in (("as converted", converted, -0.14, "C1s"), ("fine-tuned", tuned, 0.14, "C0o")):
        means, errors = zip(*results, strict=True)
        axes.errorbar(means, [row + shift for row in range(len(CHIPS))], xerr=errors, fmt=style, capsize=3, label=label)
    axes.set_yticks(range(len(CHIPS)), CHIPS)
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    axes.set_xlabel("Test accuracy, %")
    axes.legend()
    figure.suptitle(f"mlp on {options.data}: mean and standard deviation of {options.chips} chips")
    figure.savefig(options.out, dpi=90)


if __name__ == "__main__":
    main()
