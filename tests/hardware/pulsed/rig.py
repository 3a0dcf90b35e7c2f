"""One pulsed layer that is given its samples directly."""

import torch
from torch import nn

import analognn as ann


class Rig:
    def __init__(self, chip, weights, lr=0.5, **options):
        weights = torch.as_tensor(weights, dtype=torch.float32)
        self.model = nn.Sequential(nn.Linear(weights.shape[1], len(weights), bias=False))
        self.weight = self.model[0].weight
        self.set(weights)
        self.net = ann.convert(self.model, chip, torch.ones(1, weights.shape[1]))
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=lr, **options)

    def set(self, weights):
        with torch.no_grad():
            self.weight[:] = torch.as_tensor(weights)

    def step(self, x, grad):
        self.optimizer.zero_grad()
        self.net(torch.as_tensor(x, dtype=torch.float32)).backward(torch.as_tensor(grad, dtype=torch.float32))
        self.optimizer.step()
        return self.weight.detach().clone()

    def __getitem__(self, name):
        return self.net.state_dict()[f"analog.hardware.0.{name}"]


def same_state(one, other):
    first, second = one.state_dict(), other.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)
