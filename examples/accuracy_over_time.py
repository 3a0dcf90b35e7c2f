"""Plot how a network's accuracy falls as its chip of phase-change memory (PCM) ages.

    python examples/accuracy_over_time.py --data mnist --data-dir DATA

One network is trained digitally and then put on the chip, and another is trained with the chip's errors, which is
called hardware-aware. Each is tested with and without drift compensation, the gain that makes up for the fading of the
weights. That is done on the default chip and on a much worse one. docs/crossbar.md explains the result.
"""

import argparse
import copy
import statistics

import torch
from matplotlib.figure import Figure

import analognn as ann
from analognn.experiment import build_model, evaluate, fit, load_data
from analognn.hardware import PCM, Crossbar, calibrate, configure, evaluate_chips

AGES = {"1 s": 1, "1 min": 60, "1 hour": 3600, "1 day": 86_400, "1 month": 30 * 86_400, "1 year": 365 * 86_400}
CHIPS = {
    "Default chip": Crossbar(),
    # This is no real chip. It was made worse until MNIST shows the differences, with more training noise to match.
    "Harsh chip: 4x device noise, 2x drift, 6-bit ADC": Crossbar(
        device=PCM(programming_noise=4, flicker_noise=4, drift=2), adc_bits=6, train_noise=0.2
    ),
}


def curves(nets, data, chips):
    """With drift compensation and then without: for each age, the accuracy in percent on every chip."""
    for compensated in (True, False):
        rows = []
        for net in nets:
            configure(net, drift_compensation=compensated)
            rows += evaluate_chips(net, lambda net: evaluate(net, data.test, 1000), chips=chips, ages=AGES.values())
        yield compensated, [[100 * row["value"] for row in rows if row["age"] == age] for age in AGES.values()]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="digits", help="digits, mnist, cifar10 or another data set")
    parser.add_argument("--data-dir", help="where the data is, or is downloaded to")
    parser.add_argument("--epochs", type=int, default=10, help="epochs of training")
    parser.add_argument("--chips", type=int, default=10, help="simulated chips to test each network on")
    parser.add_argument("--seeds", type=int, default=1, help="networks to train in each of the two ways")
    parser.add_argument("--out", default="accuracy_over_time.png", help="the picture to write")
    options = parser.parse_args(argv)

    data = load_data(options.data, options.data_dir)
    pairs = []  # for each seed, the same model untrained and trained digitally
    for seed in range(options.seeds):
        torch.manual_seed(seed)
        untrained = build_model("mlp", data.shape)
        fit(digital := copy.deepcopy(untrained), data, options.epochs)
        pairs.append((untrained, digital))
    baseline = 100 * statistics.mean(evaluate(digital, data.test) for _, digital in pairs)
    print(f"digital: {baseline:.2f}%")

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (title, chip) in zip(figure.subplots(1, 2), CHIPS.items(), strict=True):
        plain = [ann.convert(digital, chip, data.example) for _, digital in pairs]
        aware = [ann.convert(copy.deepcopy(untrained), chip, data.example) for untrained, _ in pairs]
        for deployed, trained in zip(plain, aware, strict=True):
            calibrate(deployed, [data.train[:1000][0]])
            fit(trained, data, options.epochs, progress=False)

        axes.axhline(baseline, color="grey", linewidth=1, label="digital, no chip")
        for training, nets, colour in (("hardware-aware", aware, "C0"), ("trained digitally", plain, "C1")):
            for compensated, values in curves(nets, data, options.chips):
                label = f"{training}, {'compensated' if compensated else 'not compensated'}"
                means, errors = ([*map(measure, values)] for measure in (statistics.mean, statistics.pstdev))
                style = "o-" if compensated else "s--"
                axes.errorbar([*AGES.values()], means, errors, fmt=style, color=colour, ms=4, capsize=3, label=label)
                print(f"{title}; {label}:", ", ".join(f"{x:.2f}% at {age}" for x, age in zip(means, AGES, strict=True)))
        axes.set(title=title, xscale="log", xlabel="Time since programming", ylabel="Test accuracy, %")
        axes.set_xticks([*AGES.values()], AGES)
        axes.minorticks_off()
    axes.legend(loc="lower left")
    sample = f"{options.chips} chips" + (f" for each of {options.seeds} seeds" if options.seeds > 1 else "")
    figure.suptitle(f"mlp on {options.data}: mean and standard deviation of {sample}")
    figure.savefig(options.out, dpi=90)


if __name__ == "__main__":
    main()
