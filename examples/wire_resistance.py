"""Plot how the resistance of a crossbar's wires costs accuracy as its arrays grow, and what wins it back.

    python examples/wire_resistance.py --data mnist --data-dir DATA --seeds 3

The network is trained digitally, and the wires are solved exactly. It is tested in three ways: only calibrated, with
the digital corrections of `adapt`, and after one more epoch of training with the wires. docs/circuits.md explains the
result.
"""

import argparse
import copy
import statistics
import warnings

import torch
from matplotlib.figure import Figure
from tabulate import tabulate

import analognn as ann
from analognn.experiment import build_model, evaluate, fit, load_data
from analognn.hardware import Crossbar, Wires, adapt, calibrate, evaluate_chips

WAYS = "Digital weights", "After adapt", "Trained with the wires"


def accuracies(digital, chip, data, chips):
    """For each of the `WAYS`, the accuracy in percent on each chip."""
    images = [x for x, _ in data.train.subset(512).batches(128)]

    def measure(net, prepare=lambda net: None):
        def metric(net):
            prepare(net)
            return 100 * evaluate(net, data.test, 1000)

        return [row["value"] for row in evaluate_chips(net, metric, chips=chips, progress=False)]

    plain, trained = (ann.convert(copy.deepcopy(digital), chip, data.example) for _ in range(2))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "On its chip, this network is far")  # expected on the largest arrays
        calibrate(plain, images)
        calibrate(trained, images)
    fit(trained, data, 1, lr=5e-4, progress=False)
    return measure(plain), measure(plain, lambda net: adapt(net, images, progress=False)), measure(trained)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="digits", help="digits, mnist, cifar10 or another data set")
    parser.add_argument("--data-dir", help="where the data is, or is downloaded to")
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 128, 256, 512], help="array sizes to try")
    parser.add_argument("--ohms", type=float, nargs="+", default=[0.35, 3.5], help="resistances between two devices")
    parser.add_argument("--epochs", type=int, default=5, help="epochs of digital training")
    parser.add_argument("--chips", type=int, default=1, help="simulated chips to test each network on")
    parser.add_argument("--seeds", type=int, default=1, help="networks to train")
    parser.add_argument("--out", default="wire_resistance.png", help="the picture to write")
    options = parser.parse_args(argv)

    data, models = load_data(options.data, options.data_dir), []
    for seed in range(options.seeds):
        torch.manual_seed(seed)
        models.append(build_model("mlp", data.shape))
        fit(models[-1], data, options.epochs, progress=False)
    baseline = 100 * statistics.mean(evaluate(model, data.test) for model in models)
    print(f"Digital: {baseline:.2f}%")

    figure = Figure(figsize=(5 * len(options.ohms), 4), layout="constrained")
    for axes, ohms in zip(figure.subplots(1, len(options.ohms), squeeze=False)[0], options.ohms, strict=True):
        found = []
        for size in options.sizes:
            chip = Crossbar(rows=size, cols=size, wires=Wires(ohms, ohms))
            seeds = [range(at * options.chips, (at + 1) * options.chips) for at in range(len(models))]
            found.append([accuracies(model, chip, data, own) for model, own in zip(models, seeds, strict=True)])
        values = torch.tensor(found).transpose(1, 2).flatten(2)  # sizes, ways, chips
        means, spreads = values.mean(2), values.std(2, correction=min(1, values.shape[2] - 1))
        cell = "{:.2f} ± {:.2f}" if values.shape[2] > 1 else "{:.2f}"  # one result has no spread
        cells = [list(map(cell.format, *row)) for row in zip(means, spreads, strict=True)]
        print(tabulate(cells, [f"Size, at {ohms:g} Ω", *WAYS], "github", showindex=options.sizes), flush=True)
        for way, mean, spread in zip(WAYS, means.T, spreads.T, strict=True):
            axes.errorbar(options.sizes, mean, spread, marker="o", capsize=3, label=way)
        axes.axhline(baseline, color="grey", linestyle=":", label="Without a chip")
        axes.set_xscale("log", base=2)
        axes.set_xticks(options.sizes, map(str, options.sizes))
        axes.set(
            title=f"{ohms:g} Ω between cells", xlabel="Most rows and columns of an array", ylabel="Test accuracy, %"
        )
    figure.axes[-1].legend()
    figure.savefig(options.out, dpi=100)


if __name__ == "__main__":
    main()
