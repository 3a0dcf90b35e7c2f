"""Train on MNIST with a backward pass that is analog: every gradient is noisy and has 8 bits.

python examples/noisy_gradients.py --data-dir DATA

The forward pass stays exact. `ann.grad(site)` puts effects on the gradient that flows back through a site.
"""

import argparse

import torch

import analognn as ann
from analognn.experiment import build_model, evaluate, fit, load_data

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="mnist", help="mnist, or digits, which needs no download")
parser.add_argument("--data-dir", default="data", help="where the data is, or is downloaded to")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

torch.manual_seed(0)
data = load_data(args.data, args.data_dir)
net = ann.record(build_model("mlp", data.shape), data.example)

# Gradients shrink as training goes on, so both the noise and the converter's range follow their size.
effects = ann.nn.MultiplicativeNoise(std=0.1), ann.precision.Quantize(bits=8, bound="max", stochastic=True)
net.splice(ann.grad(ann.after(torch.nn.Linear)), *effects)  # on the gradient of each layer's output
net.splice(ann.grad(ann.param("*")), *effects)  # and on that of each parameter
print(net.summary())

fit(net, data, epochs=args.epochs)
print(f"test accuracy {evaluate(net, data.test):.2%}")
