"""Train on MNIST without backpropagation: each hidden layer gets the output's error through a fixed random matrix.

python examples/direct_feedback_alignment.py --data-dir DATA

This suits hardware that cannot run its weights backwards. The forward pass stays exact. See docs/rules.md.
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

ann.nn.direct_feedback_alignment(net)
print(net.summary())

fit(net, data, epochs=args.epochs)
print(f"test accuracy {evaluate(net, data.test):.2%}")
