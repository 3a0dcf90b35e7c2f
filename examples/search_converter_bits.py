"""Search for the converter bits of each layer that give a convolutional network the most accuracy for its energy.

    pip install ".[search]"
    python examples/search_converter_bits.py --data cifar10 --data-dir DATA

The network is trained digitally and put on a crossbar. Each layer's input converters (DACs) and output converters
(ADCs) may have 4, 5, 6 or 8 bits. The search sees only training images. Its designs are then tested on other images and
on another chip, beside the uniform designs, in which all layers are alike. docs/cost.md has the results.
"""

import argparse
import time

import torch
from matplotlib.figure import Figure
from tabulate import tabulate
from torch.nn import functional as F

import analognn as ann
from analognn.experiment import build_model, evaluate, fit, load_data
from analognn.hardware import Crossbar, calibrate, evaluate_chips, search

SPACE = {"dac_bits": [4, 5, 6, 8], "adc_bits": [4, 5, 6, 8]}
QUANTILE = 0.9995  # the share of inputs within the range. With few bits, it pays to clip more than by default
TEST_CHIP = 1000  # the seed of a chip that the search does not use
BATCH = 32


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="digits", help="digits, mnist, cifar10 or another data set")
    parser.add_argument("--data-dir", help="where the data is, or is downloaded to")
    parser.add_argument("--epochs", type=int, default=1, help="epochs of digital training")
    parser.add_argument("--trials", type=int, default=50, help="designs to try")
    parser.add_argument("--search-images", type=int, default=192, help="training images to score each design on")
    parser.add_argument("--test-images", type=int, default=3000, help="images to test the final designs on")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the training and of the search")
    parser.add_argument("--storage", help="a file that keeps the trials, so that an interrupted search can go on")
    parser.add_argument("--out", default="search_converter_bits.png", help="the picture to write")
    options = parser.parse_args(argv)
    started = time.perf_counter()

    data = load_data(options.data, options.data_dir)
    torch.manual_seed(options.seed)
    model = build_model("cnn", data.shape)
    fit(model, data, options.epochs, batch_size=64)
    test, images = data.test.subset(options.test_images), data.train.subset(options.search_images)[:][0]
    with torch.no_grad():
        digital = model.eval()(images).log_softmax(1)

    def closeness(net):
        """Minus the KL divergence from the digital model. On few images, it is far less noisy than the accuracy."""
        analog = torch.cat([net(batch) for batch in images.split(BATCH)]).log_softmax(1)
        return -F.kl_div(analog, digital, reduction="batchmean", log_target=True)

    x = images[:BATCH]
    net = ann.convert(model, Crossbar(), x)
    calibrate(net, [x], quantile=QUANTILE, adc=True)
    settings = {"quantile": QUANTILE, "digital": False, "chips": 1, "storage": options.storage, "seed": options.seed}
    front = search(net, closeness, x, SPACE, trials=options.trials, **settings)

    accuracies = {}
    for point in (*front, *front.uniform):
        if point.energy not in accuracies:
            (row,) = evaluate_chips(
                point.apply(net), lambda net: evaluate(net, test, BATCH), chips=[TEST_CHIP], progress=False
            )
            accuracies[point.energy] = 100 * row["value"]
    searched, uniform = (
        [(1e9 * point.energy / len(x), accuracies[point.energy], -point.metric, point.in_words()) for point in points]
        for points in (front, front.uniform)
    )
    baseline = 100 * evaluate(model, test)
    for title, rows in ("searched", searched), ("uniform", uniform):
        print(tabulate(rows, ["nJ an image", "test accuracy, %", "KL", title], floatfmt=(".1f", ".2f", ".4f")), "\n")
    print(*front.remarks, sep="\n")
    print(f"\nDigital: {baseline:.2f}% on {len(test):,} test images of {data.name}.")
    report(searched, uniform, baseline)
    draw(searched, uniform, baseline, f"cnn on {data.name}, {len(test):,} test images").savefig(options.out, dpi=90)
    print(f"It took {(time.perf_counter() - started) / 60:.1f} minutes.")
    return searched, uniform


def report(searched, uniform, baseline):
    """Compare each uniform design with the search's choice for at most that energy, made without the test images."""
    rivals = [[one for one in searched if one[0] <= energy][-1] for energy, *_ in uniform]
    leads = [rival[1] - own[1] for rival, own in zip(rivals, uniform, strict=True)]
    print(f"At a uniform setting's energy, the search leads by {min(leads):+.2f} to {max(leads):+.2f} points.")
    good = [next((one[0] for one in rows if one[1] >= baseline - 1), None) for rows in (searched, uniform)]
    if None in good:
        print("A loss of only one point is out of reach.")
        return
    print(
        f"Within one point of digital: {good[0]:.1f} nJ an image. That is {1 - good[0] / good[1]:.0%} less than the "
        f"best uniform setting's {good[1]:.1f} nJ, and {1 - good[0] / uniform[-1][0]:.0%} less than the costliest."
    )


def draw(searched, uniform, baseline, title):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(baseline, color="grey", linewidth=1, label="digital")
    axes.axhline(baseline - 1, color="grey", linewidth=1, linestyle=":", label="one point less")
    for label, rows, style in ("the same bits in all layers", uniform, "C1s-"), ("searched", searched, "C0o-"):
        axes.plot([row[0] for row in rows], [row[1] for row in rows], style, drawstyle="steps-post", ms=4, label=label)
    axes.set(xlabel="Energy for an image, nJ (bare components, to compare designs)", ylabel="Test accuracy, %")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.suptitle(title)
    return figure


if __name__ == "__main__":
    main()
