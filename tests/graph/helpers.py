"""Small models, and the comparison with plain PyTorch."""

import copy
from collections import OrderedDict

import torch
from torch import nn

from analognn.graph.model.pytree import copy_tree, flatten


def mlp():
    layers = {
        "fc1": nn.Linear(4, 6),
        "act": nn.Tanh(),
        "fc2": nn.Linear(6, 5),
        "act2": nn.Tanh(),
        "fc3": nn.Linear(5, 3),
    }
    return nn.Sequential(OrderedDict(layers))


class Model(nn.Module):
    """`Model(lambda self, x: self.fc(x), fc=nn.Linear(2, 2))`"""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def residual():
    def forward(self, x):
        hidden = self.relu(self.fc1(x))
        return self.relu(self.fc2(hidden) + hidden)

    return Model(forward, fc1=nn.Linear(4, 4), fc2=nn.Linear(4, 4), relu=nn.ReLU())


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return self.factor * x


class Shift(nn.Module):
    def __init__(self, amount):
        super().__init__()
        self.amount = amount

    def forward(self, x):
        return x + self.amount


def floats(result):
    return [y for y in flatten(result)[0] if y.is_floating_point()]


def loss_of(result):
    return sum((y * torch.linspace(-1, 2, y.numel()).reshape(y.shape)).sum() for y in floats(result))


def step(model, args, kwargs=None, seed=1):
    """The results and all gradients of one step."""
    args, kwargs = copy_tree((args if type(args) is tuple else (args,), kwargs or {}))
    source = getattr(model, "source", model)
    source.zero_grad()
    torch.manual_seed(seed)
    result = model(*args, **kwargs)
    if (loss := loss_of(result)).requires_grad:
        loss.backward()
    return {
        "results": [y.detach() for y in flatten(result)[0]],
        "inputs": [x.grad for x in flatten((args, kwargs))[0]],
        "parameters": {name: p.grad for name, p in source.named_parameters()},
        "buffers": {name: buffer.clone() for name, buffer in source.named_buffers()},
    }


def assert_like_source(net, args, kwargs=None, reference=None, **tolerances):
    reference = copy.deepcopy(net.source) if reference is None else reference
    torch.testing.assert_close(step(net, args, kwargs), step(reference, args, kwargs), **tolerances)
