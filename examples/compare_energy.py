"""Compare one model's accuracy, energy, latency and area on a memory crossbar and on two kinds of photonic core.

    python examples/compare_energy.py --data mnist --data-dir DATA

The model is trained digitally. The crossbar's cost is given for its bare components, and with the overhead of HERMES, a
chip that was measured. That of the mesh of interferometers is given with heaters, and with micromechanical (MEMS) phase
shifters, which hold a phase without power. docs/cost.md says what is counted.
"""

import argparse
import copy
import statistics

import torch
from matplotlib.figure import Figure
from tabulate import tabulate

import analognn as ann
from analognn.experiment import build_model, evaluate, fit, load_data
from analognn.hardware import Crossbar, MZIMesh, RingBank, Technology, calibrate, cost, evaluate_chips

CONVERTERS = {"dac_bits": 8, "adc_bits": 8}
MESH = MZIMesh(size=8, **CONVERTERS)  # small, since the laser's power grows exponentially with the size
# Each chip, with the technologies to estimate its cost in. A technology does not change the accuracy.
CHIPS = {
    "crossbar": (Crossbar(rows=256, cols=256, **CONVERTERS), {"": Technology(), " as HERMES": Technology.hermes()}),
    "mesh": (MESH, {", heaters": Technology(), ", MEMS": Technology(heater_power=0)}),
    "ring bank": (RingBank(**CONVERTERS), {"": Technology()}),
}
HEADERS = "chip", "accuracy, %", "std", "nJ an image", "TOPS/W", "latency, ns", "area, mm²", "most goes to", "overhead"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="digits", help="digits, mnist, cifar10 or another data set")
    parser.add_argument("--data-dir", help="where the data is, or is downloaded to")
    parser.add_argument("--epochs", type=int, default=10, help="epochs of digital training")
    parser.add_argument("--hidden", type=int, nargs="+", default=[256, 128], help="the widths of the hidden layers")
    parser.add_argument("--chips", type=int, default=3, help="simulated chips of each kind to test on")
    parser.add_argument("--out", default="compare_energy.png", help="the picture to write")
    options = parser.parse_args(argv)

    data = load_data(options.data, options.data_dir)
    torch.manual_seed(0)
    model = build_model("mlp", data.shape, hidden=options.hidden)
    fit(model, data, options.epochs)
    baseline, x = 100 * evaluate(model, data.test), data.test.subset(100)[:][0]

    rows = []
    for name, (chip, technologies) in CHIPS.items():
        net = ann.convert(copy.deepcopy(model), chip, data.example)
        calibrate(net, [data.train[:1000][0]])
        tests = evaluate_chips(net, lambda net: 100 * evaluate(net, data.test, 1000), chips=options.chips)
        values = [row["value"] for row in tests]
        for suffix, technology in technologies.items():
            found = cost(net, x, technology=technology).per_sample(len(x))
            figures = 1e9 * found.energy, found.tops_per_watt, 1e9 * found.latency, 1e6 * found.area
            largest = max(found.components, key=found.components.get)
            share = f"{largest}, {found.components[largest] / found.energy:.0%}"
            overhead = "included" if technology.overhead_power else "none"
            rows.append((name + suffix, statistics.mean(values), statistics.pstdev(values), *figures, share, overhead))
    print(tabulate(rows, HEADERS, "github", floatfmt=("", ".2f", ".2f", ".4g", ".3g", ".4g", ".4g")))
    print(f"\nDigital: {baseline:.2f}%. Use these figures to compare designs, not to predict a chip.")

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axhline(baseline, color="grey", linewidth=1, label="digital")
    for (name, accuracy, spread, energy, *_), shape in zip(rows, "osD^v", strict=True):
        axes.errorbar(energy, accuracy, spread, fmt=shape, capsize=3, label=name)
    axes.set(xscale="log", ylabel="Test accuracy, %")
    axes.set_xlabel("Energy for an image, nJ (an overhead only as HERMES; to compare designs)")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    figure.suptitle(f"mlp on {data.name}, as it was trained digitally: {options.chips} chips of each kind")
    figure.savefig(options.out, dpi=90)
    return rows


if __name__ == "__main__":
    main()
