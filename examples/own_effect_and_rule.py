"""Train on MNIST with an effect and a backward rule of your own.

python examples/own_effect_and_rule.py --data-dir DATA

An effect changes a signal as hardware would. A backward rule replaces a layer's derivative. docs/effects.md and
docs/editing.md explain how to write them.
"""

import argparse

import torch

import analognn as ann
from analognn.experiment import build_model, evaluate, fit, load_data


class Amplifier(ann.nn.Elementwise):
    """An effect that saturates softly at `limit`, and adds noise. It is differentiated and compiled for you."""

    def __init__(self, limit: float, std: float) -> None:
        super().__init__()
        self.limit, self.std = limit, std

    def formula(self, x, noise):
        return self.limit * torch.tanh(x / self.limit) + self.std * noise.normal()


def sign_feedback(grad, call):
    """A rule that sends the gradient back through the signs of the weights, scaled by their mean magnitude."""
    weight = call.params["weight"]
    return grad @ (weight.sign() * weight.abs().mean())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="mnist", help="mnist, or digits, which needs no download")
parser.add_argument("--data-dir", default="data", help="where the data is, or is downloaded to")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

torch.manual_seed(0)
data = load_data(args.data, args.data_dir)
net = ann.record(build_model("mlp", data.shape), data.example)

net.splice(ann.after(["fc1", "fc2"]), Amplifier(limit=2.0, std=0.1))
net.set_backward(["fc2", "fc3"], sign_feedback)
print(net.summary())

fit(net, data, epochs=args.epochs)
print(f"test accuracy {evaluate(net, data.test):.2%}")
