"""Train a small convolutional network on asymmetric devices, by pulsed SGD and by three methods made for them.

python examples/train_on_chip.py --data mnist --data-dir DATA --images 10000 --epochs 3 --seeds 3
"""

import argparse
import statistics

import torch
from tabulate import tabulate
from torch import nn

import analognn as ann
from analognn.experiment import evaluate, load_data
from analognn.hardware import MixedPrecision, PulsedCrossbar, PulsedSGD, SoftBounds, TikiTaka, TTv2

DEVICE = SoftBounds(step=0.02, bound=1.0)
UPDATES = {
    "Floating point": None,
    "Pulsed SGD": PulsedSGD(),
    "Mixed precision": MixedPrecision(),
    "Tiki-Taka": TikiTaka(),
    "TTv2": TTv2(granularity=500),  # chosen on the digits. The default, 5,000, learns this network more slowly
}


def small_cnn(shape, classes):
    channels, height, width = shape
    return nn.Sequential(
        *(nn.Conv2d(channels, 8, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2)),
        nn.Flatten(),
        nn.Linear(16 * (height // 4) * (width // 4), classes),
    )


def train(update, data, images, epochs, seed):
    """The test accuracy in percent when new and after a day, and the pulses for each weight."""
    torch.manual_seed(seed)
    net = small_cnn(data.shape, len(data.classes))
    if update is not None:
        net = ann.convert(net, PulsedCrossbar(DEVICE, update), data.example)
        ann.hardware.program(net, seed)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for x, labels in images.batches(16, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x), labels).backward()
            optimizer.step()
        scheduler.step()
    new = 100 * evaluate(net, data.test)
    if update is None:
        return new, new, 0
    ann.hardware.drift(net, 86_400)
    rows = ann.hardware.count_pulses(net)
    pulses = sum(row["pulses"] + row["fast_pulses"] for row in rows) / sum(row["weights"] for row in rows)
    return new, 100 * evaluate(net, data.test), pulses


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="digits")
    parser.add_argument("--data-dir")
    parser.add_argument("--images", type=int, help="the most to train on")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args(argv)

    data, rows = load_data(options.data, options.data_dir), []
    for name, update in UPDATES.items():
        images = data.train.subset(options.images)
        runs = [train(update, data, images, options.epochs, seed) for seed in range(options.seeds)]
        rows.append([name, *map(statistics.mean, zip(*runs, strict=True))])
    headers = ["", "Test accuracy, %", "After a day", "Pulses for each weight"]
    print(tabulate(rows, headers, "github", floatfmt=("", ".2f", ".2f", ",.0f")))
    return rows


if __name__ == "__main__":
    main()
