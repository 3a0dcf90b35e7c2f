"""A model is changed at random between calls, and its network must go on matching a plain twin."""

import copy
import io
import types

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from torch import nn
from torch.nn.utils import prune

import analognn as ann
from analognn.graph.engines import replay
from analognn.graph.model.index import ModelIndex
from analognn.graph.model.reads import ModelReads
from tests.graph.helpers import step

pytestmark = pytest.mark.filterwarnings("ignore:.*(has no input range|ran for the first time)")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.gains = nn.Conv1d(1, 1, 3, padding=1), nn.BatchNorm1d(4), [1.0]
        self.register_buffer("mask", None)
        self.register_buffer("bank", torch.ones(2, 4))

    def forward(self, x):
        y = self.norm(self.conv(x[:, None])[:, 0]) * sum(self.gains) + self.bank[-1] / len(self.bank)
        y = y if self.training else 2 * y
        return x + (y if self.mask is None else y * self.mask)


class Subject(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block, self.drop = nn.Linear(4, 4), Block(), nn.Dropout(0.0)
        self.head = nn.Sequential(nn.Tanh(), nn.Linear(4, 3))
        self.temperature, self.options = 1.0, types.SimpleNamespace(skip=False)

    def forward(self, x):
        hidden = self.drop(self.first(x))
        return self.head(hidden if self.options.skip else self.block(hidden)) / self.temperature


class Counting(nn.Module):
    """Keeps state, so that a model which holds it runs its own code."""

    def __init__(self):
        super().__init__()
        self.state = types.SimpleNamespace(calls=0)

    def forward(self, x):
        self.state.calls += 1
        return x + 0.01 * self.state.calls


class Negated:
    def __init__(self, module):
        self.module = module

    def __call__(self, x):
        return -type(self.module).forward(self.module, x)


def halve(module, args, y):
    return y / 2


def toggle_hook(module):
    if module._forward_hooks:
        module._forward_hooks.clear()
    else:
        module.register_forward_hook(halve)


def toggle_patch(module):
    if vars(module).pop("forward", None) is None:
        module.forward = Negated(module)


def toggle_pruning(model):
    if prune.is_pruned(model.first):
        prune.remove(model.first, "weight")
    else:
        prune.l1_unstructured(model.first, "weight", 0.25)


def dilate(model):
    conv = model.block.conv
    conv.dilation = conv.padding = (3 - conv.dilation[0],)


def new_weight(model):
    model.head[1].weight = nn.Parameter(torch.randn(model.head[1].weight.shape))


def train_a_step(model, runner):
    optimizer = torch.optim.SGD(runner.parameters(), lr=0.05)
    optimizer.zero_grad()
    runner(torch.randn(3, 4)).square().mean().backward()
    optimizer.step()


CHANGES = {
    "attribute": lambda model: setattr(model, "temperature", model.temperature * 1.5),
    "nested option": lambda model: setattr(model.options, "skip", not model.options.skip),
    "list": lambda model: model.block.gains.append(0.5),
    "grown buffer": lambda model: setattr(model.block, "bank", torch.rand(len(model.block.bank) + 1, 4)),
    "optional buffer": lambda model: setattr(model.block, "mask", torch.rand(4) if model.block.mask is None else None),
    "dilation": dilate,
    "dropout": lambda model: setattr(model.drop, "p", 0.5 - model.drop.p),
    "layer's hook": lambda model: toggle_hook(model.first),
    "container's hook": lambda model: toggle_hook(model.block),
    "patched layer": lambda model: toggle_patch(model.head[1]),
    "patched container": lambda model: toggle_patch(model.block),
    "new head": lambda model: model.head.__setitem__(1, nn.Linear(4, 8 - model.head[1].out_features)),
    "new child": lambda model: model.head.append(nn.Softsign()),
    "new parameter": new_weight,
    "pruning": toggle_pruning,
    "freezing": lambda model: model.block.requires_grad_(not model.block.conv.weight.requires_grad),
    "mode": lambda model: model.train(not model.training),
    "one mode": lambda model: model.block.norm.train(not model.block.norm.training),
}


class Twins(RuleBasedStateMachine):
    @initialize(engine=st.sampled_from(["static", "stepwise"]), on_chip=st.booleans(), own_code=st.booleans())
    def make(self, engine, on_chip, own_code):
        torch.manual_seed(0)
        model, x, self.rows, self.seed = Subject(), torch.randn(3, 4), 3, 0
        if own_code:
            model.head.append(Counting())
        self.twin = copy.deepcopy(model)
        self.net = ann.convert(model, ann.hardware.Crossbar.ideal(), x) if on_chip else ann.record(model, x)
        self.net.engine = engine

    def on_both(self, action):
        self.seed += 1
        for model, runner in (self.net.source, self.net), (self.twin, self.twin):
            torch.manual_seed(self.seed)
            action(model, runner)

    @rule(names=st.lists(st.sampled_from(sorted(CHANGES)), min_size=1, max_size=2))
    def change(self, names):
        for name in names:
            self.on_both(lambda model, runner, name=name: CHANGES[name](model))

    @rule(rows=st.integers(2, 5), what=st.sampled_from(["shape", "step", "summary", "copy", "pickle", "state dict"]))
    def use(self, rows, what):
        if what == "shape":
            self.rows = rows
        elif what == "step":
            self.on_both(train_a_step)
        elif what == "summary":
            self.net.summary()
        elif what == "state dict":
            self.net.load_state_dict(copy.deepcopy(self.net.state_dict()))
        elif what == "copy" and not prune.is_pruned(self.twin):  # torch cannot copy a pruned module either
            self.net = copy.deepcopy(self.net)
        elif what == "pickle":
            torch.save(self.net, file := io.BytesIO())
            self.net = torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    @invariant()
    def agree(self):
        x = torch.linspace(-1, 2, 4 * self.rows).reshape(-1, 4).sin().requires_grad_()
        torch.testing.assert_close(step(self.net, x), step(self.twin, x), rtol=1e-3, atol=1e-4)


def run(examples):
    quick = {"phases": [Phase.generate], "suppress_health_check": list(HealthCheck), "report_multiple_bugs": False}
    run_state_machine_as_test(Twins, settings=settings(max_examples=examples, stateful_step_count=12, **quick))


def test_a_network_matches_its_twin_through_any_changes():
    run(60)


@pytest.mark.parametrize(
    "guard",
    [
        (ModelReads, "hold", lambda self: True),
        (ModelIndex, "is_current", lambda self: True),
        (ModelIndex, "state", lambda self: ()),
        (replay.ReplayCheck, "obstacle", lambda self, look_again=False: None),
    ],
    ids=["attributes", "structure", "flags and shapes", "earning replay"],
)
def test_the_comparison_fails_when_a_guard_is_removed(guard, monkeypatch):
    monkeypatch.setattr(*guard)
    with pytest.raises((AssertionError, KeyError, TypeError, UserWarning)):
        run(60)
