"""Train a convolutional network on CIFAR-10 for an analog chip, with an ordinary PyTorch loop.

python examples/cifar10.py --data-dir DATA

The chip is a crossbar of phase-change memory (PCM). With --hardware autorange it is the signal chain, which clips,
rounds and adds noise, with gains that scale each signal to fill its range.
"""

import argparse
import math

import torch

import analognn as ann
from analognn.experiment import build_model, evaluate, load_data

HARDWARE = {"pcm": ann.hardware.Crossbar(), "autorange": ann.hardware.SignalChain(autorange=True)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data-dir", default="data", help="where the data is, or is downloaded to")
parser.add_argument("--hardware", choices=HARDWARE, default="pcm")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
data = load_data("cifar10", args.data_dir)
model = build_model("cnn", data.shape, len(data.classes)).to(device)
# The only line that differs from digital training.
net = ann.convert(model, HARDWARE[args.hardware], data.example.to(device))

optimizer = torch.optim.Adam(net.parameters(), lr=2e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * math.ceil(len(data.train) / 64))
for epoch in range(1, args.epochs + 1):
    for x, y in data.train.batches(64, shuffle=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x.to(device)), y.to(device)).backward()
        optimizer.step()
        schedule.step()
    print(f"epoch {epoch}: test accuracy on {data.name} {evaluate(net, data.test):.2%}")
