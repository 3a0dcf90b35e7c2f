"""Train a noisy, low-precision network on MNIST with an ordinary PyTorch loop.

python examples/mnist.py --data-dir DATA

Each layer's inputs, weights and outputs are clipped to [-1, 1], rounded to 33 levels (about 5 bits) and disturbed by
noise. The loop is kept plain. `analognn train --data mnist` adds a recipe for this chip: see docs/recipes.md.
"""

import argparse
import math

import torch
from torch import nn

import analognn as ann
from analognn.experiment import load_data

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="mnist", help="mnist, or digits, which needs no download")
parser.add_argument("--data-dir", default="data", help="where the data is, or is downloaded to")
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
data = load_data(args.data, args.data_dir)
model = nn.Sequential(
    nn.Flatten(),
    nn.Linear(math.prod(data.shape), 256),
    nn.GELU(),
    nn.Linear(256, 128),
    nn.GELU(),
    nn.Linear(128, 10),
).to(device)

# The only line that differs from digital training. The levels are multiples of 1/16, and the noise is strong enough to
# move half of all values to another level.
net = ann.convert(model, ann.hardware.SignalChain(precision=16, leakage=0.5), data.example.to(device))

optimizer = torch.optim.Adam(net.parameters(), lr=2e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * math.ceil(len(data.train) / 128))
for epoch in range(1, args.epochs + 1):
    net.train()
    for x, y in data.train.batches(128, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x.to(device)), y.to(device)).backward()
        optimizer.step()
        schedule.step()

    net.eval()  # the noise stays on
    with torch.no_grad():
        correct = sum((net(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in data.test.batches(128))
    print(f"epoch {epoch}: test accuracy {correct / len(data.test):.2%}")
