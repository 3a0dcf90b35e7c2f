"""Plot how many bits a crossbar's output converters (ADCs) need, for several ways of storing the weights.

    python examples/slices_and_adc_bits.py --data mnist --data-dir DATA --seeds 3

The network is trained digitally. Each weight's bits are spread over 1 to 8 arrays, called slices. Its sign is stored by
a pair of devices (the differential mapping), or by adding a constant to it (the offset mapping). docs/circuits.md
explains both, and the result.
"""

import argparse
import itertools
import statistics
import warnings

import torch
from matplotlib.figure import Figure
from tabulate import tabulate

import analognn as ann
from analognn.experiment import build_model, evaluate, fit, load_data
from analognn.hardware import Crossbar, calibrate, evaluate_chips

SLICES = 1, 2, 4, 8
# The weights' bits. A pair of devices needs none for the sign, so both mappings leave 8 for the slices to share.
MAPPINGS = {"differential": 9, "offset": 8}


def accuracy(models, chip, data, chips):
    """Yield the accuracy in percent of each network on each chip."""
    for model in models:
        net = ann.convert(model, chip, data.example)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "On its chip, this network is far")  # expected with few bits
            calibrate(net, [x for x, _ in data.train.subset(512).batches(128)], adc=True)
        rows = evaluate_chips(net, lambda net: 100 * evaluate(net, data.test, 1000), chips=chips, progress=False)
        yield from (row["value"] for row in rows)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="digits", help="digits, mnist, cifar10 or another data set")
    parser.add_argument("--data-dir", help="where the data is, or is downloaded to")
    parser.add_argument("--bits", type=int, nargs="+", default=[3, 4, 5, 6, 8], help="the ADC bits to try")
    parser.add_argument("--epochs", type=int, default=5, help="epochs of digital training")
    parser.add_argument("--chips", type=int, default=1, help="simulated chips to test each network on")
    parser.add_argument("--seeds", type=int, default=1, help="networks to train")
    parser.add_argument("--out", default="slices_and_adc_bits.png", help="the picture to write")
    options = parser.parse_args(argv)

    data = load_data(options.data, options.data_dir)
    models = []
    for seed in range(options.seeds):
        torch.manual_seed(seed)
        models.append(model := build_model("mlp", data.shape))
        fit(model, data, options.epochs, progress=False)
    print(f"Digital: {100 * statistics.mean(evaluate(model, data.test) for model in models):.2f}%")

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (mapping, weight_bits) in zip(figure.subplots(1, 2), MAPPINGS.items(), strict=True):
        table = {slices: [] for slices in SLICES}
        for slices, bits in itertools.product(SLICES, options.bits):
            chip = Crossbar(rows=256, mapping=mapping, weight_bits=weight_bits, slices=slices, adc_bits=bits)
            table[slices].append(statistics.mean(accuracy(models, chip, data, options.chips)))
        rows = [[slices, *values] for slices, values in table.items()]
        print(
            tabulate(rows, [f"Slices, {mapping}", *(f"{bits} bits" for bits in options.bits)], "github", floatfmt=".1f")
        )
        for slices, values in table.items():
            axes.plot(options.bits, values, marker="o", label=str(slices))
        axes.set(
            title=f"{mapping.capitalize()} mapping", xlabel="ADC bits", ylabel="Test accuracy, %", xticks=options.bits
        )
    figure.axes[0].legend(title="Slices")
    figure.savefig(options.out, dpi=100)


if __name__ == "__main__":
    main()
