"""Does training for a chip beat training digitally? Both ways, over several seeds, on many chips as they age.

python benchmarks/chip_accuracy.py --data mnist --data-dir DATA --hardware pcm

Each run is `analognn train` at its defaults. Its digital twin differs only in `hardware_aware = false`. With --out the
runs are kept, and the command goes on where it stopped.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from tabulate import tabulate

from analognn.experiment import config
from analognn.experiment.run import run

HARDWARE = {
    "pcm": {"name": "pcm"},
    "reram": {"name": "reram"},
    "signal-chain": {"name": "signal-chain"},
    "gains": {"name": "signal-chain", "autorange": True},
}


def train(options, is_aware, out):
    results = []
    for seed in range(options.seed, options.seed + options.seeds):
        experiment = {
            "seed": seed,
            "analysis": False,
            "data": {"name": options.data, "dir": options.data_dir},
            "model": {"name": options.model},
            "hardware": HARDWARE[options.hardware],
            "training": {"epochs": options.epochs, "hardware_aware": is_aware},
            "evaluation": {"chips": options.chips},
        }
        name = f"{options.model}-{options.hardware}-{'aware' if is_aware else 'twin'}-{seed}"
        results.append(run(config.resolve(experiment), out / name, resume=True))
    return results


def spread(values):
    return 100 * statistics.mean(values), 100 * statistics.stdev(values) if len(values) > 1 else 0.0


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="digits")
    parser.add_argument("--data-dir", default="data")
    parser.add_argument("--model", default="mlp")
    parser.add_argument("--hardware", choices=HARDWARE, default="pcm")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--chips", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--out")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        aware, twins = (train(options, is_aware, Path(options.out or scratch)) for is_aware in (True, False))

    table = []
    for at, row in enumerate(aware[0]["chips"]):
        ours, theirs = ([result["chips"][at]["mean"] for result in results] for results in (aware, twins))
        table.append([row["age_text"], *spread(ours), *spread(theirs)])
    print(tabulate(table, ["age", "for the chip, %", "±", "digitally, %", "±"], "github", floatfmt=".2f"))
    print("Without the chip: {:.2f} ± {:.2f}".format(*spread([twin["digital_accuracy"] for twin in twins])))
    print(f"Each is the mean and standard deviation over {options.seeds} seeds, of the mean of {options.chips} chips.")
    return table


if __name__ == "__main__":
    main()
