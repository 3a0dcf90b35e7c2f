"""No way of changing what a formula reads may leave a stale result, or compile again."""

import dataclasses
import math
import random
import types

import numpy as np
import pytest
import torch

from analognn.kernels import Chain, Elementwise, next_key, noise_scope, normal, use_backend
from analognn.kernels.backends import kernel
from tests.kernels.samples import Affine, Clip, Formula, Gauss, Round, converter

X = torch.tensor([1.0, -2.0, 3.0])
FACTOR = 2.0
TABLE = {"factor": 2.0}
CONFIG = types.SimpleNamespace(factor=2.0)


def read_global():
    return FACTOR


@dataclasses.dataclass
class Config:
    factor: float = 2.0

    def root(self):
        return math.sqrt(self.factor**2)


class Scale(Elementwise):
    inherited = 2.0

    def __init__(self, read):
        super().__init__()
        self.read = read
        self.factor, self.items, self.config, self.name = 2.0, [2.0], Config(), "factor"
        self.inner = torch.nn.Module()
        self.inner.factor = 2.0

    @property
    def derived(self):
        return math.exp(math.log(self.factor))

    def formula(self, x, noise):
        return x * self.read(self)


def assert_scales(chain, factor, **operands):
    for _ in range(3):  # later calls take a shortcut
        torch.testing.assert_close(chain(X, **operands), X * factor)


WAYS = {
    "attribute": (lambda s: s.factor, lambda s, m: setattr(s, "factor", 5.0)),
    "instance dictionary": (lambda s: s.factor, lambda s, m: vars(s).update(factor=5.0)),
    "number to tensor": (lambda s: s.factor, lambda s, m: setattr(s, "factor", torch.tensor(5.0))),
    "property": (lambda s: s.derived, lambda s, m: setattr(s, "factor", 5.0)),
    "getattr": (lambda s: getattr(s, s.name), lambda s, m: setattr(s, "factor", 5.0)),
    "new attribute": (lambda s: getattr(s, "later", 2.0), lambda s, m: setattr(s, "later", 5.0)),
    "class attribute": (lambda s: s.inherited, lambda s, m: m.setattr(Scale, "inherited", 5.0)),
    "shadowed class attribute": (lambda s: s.inherited, lambda s, m: setattr(s, "inherited", 5.0)),
    "list item": (lambda s: s.items[0], lambda s, m: s.items.__setitem__(0, 5.0)),
    "list length": (lambda s: sum(s.items), lambda s, m: s.items.append(3.0)),
    "method of a setting": (lambda s: s.config.root(), lambda s, m: setattr(s.config, "factor", 5.0)),
    "submodule": (lambda s: s.inner.factor, lambda s, m: setattr(s.inner, "factor", 5.0)),
    "global in a helper": (lambda s: read_global(), lambda s, m: m.setitem(globals(), "FACTOR", 5.0)),
    "global dictionary": (lambda s: TABLE["factor"], lambda s, m: m.setitem(TABLE, "factor", 5.0)),
    "global object": (lambda s: CONFIG.factor, lambda s, m: m.setattr(CONFIG, "factor", 5.0)),
    "numpy arithmetic": (lambda s: np.sqrt(s.factor**2), lambda s, m: setattr(s, "factor", 5.0)),
    "mode": (lambda s: 2.0 if s.training else 5.0, lambda s, m: s.eval()),
    "string": (lambda s: 2.0 if s.name == "factor" else 5.0, lambda s, m: setattr(s, "name", None)),
    "function": (lambda s: 2.0, lambda s, m: setattr(s, "read", lambda s: 5.0)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_change_is_seen_at_the_next_call(way, monkeypatch):
    read, change = WAYS[way]
    chain = Chain(Scale(read))
    assert_scales(chain, 2)
    change(chain[0], monkeypatch)
    assert_scales(chain, 5)
    assert "(fused" in chain.describe()


def test_closures_and_parents_are_watched():
    extra = 1.0

    class Child(Scale):
        def formula(self, x, noise):
            return super().formula(x, noise) * extra

    chain = Chain(Child(lambda s: s.factor))
    assert_scales(chain, 2)
    extra = 3.0
    assert_scales(chain, 6)
    chain[0].factor = 1.0
    assert_scales(chain, 3)
    assert "(fused" in chain.describe()


def test_tensor_settings_are_read_at_every_call():
    chain = Chain(Scale(lambda s: s.a * s.b))
    chain[0].a = chain[0].b = torch.nn.Parameter(torch.tensor(2.0))
    assert_scales(chain, 4)
    chain[0].b = torch.nn.Parameter(torch.tensor(3.0))
    assert_scales(chain, 6)
    chain[0].a.data.fill_(1)
    assert_scales(chain, 3)
    torch.testing.assert_close(torch.func.functional_call(chain, {"0.b": torch.tensor(7.0)}, X), X * 7)
    chain(X).sum().backward()
    assert chain[0].a.grad == 3 * X.sum()


def test_operands_may_change_their_value_and_kind():
    chain = Chain(Affine())
    for scale in (2.0, 3.0, torch.tensor(4.0), torch.tensor([True, False, True]), 2, np.float32(6), 2.0):
        assert_scales(chain, scale, scale=scale, bias=0.0)


def test_annealing_compiles_nothing():
    chain, power, x = converter(), Chain(Scale(lambda s: s.base**s.factor)), torch.randn(100)
    power[0].base = torch.tensor(2.0)
    chain(x), power(X)
    built = kernel.kernel_for.cache_info().misses
    for step, value in enumerate([3.0, 2.0, 1.0, 0.5, 0.0, 1]):
        chain[0].bound, chain[1].bits, chain[2].std, power[0].factor = value, step + 1, value, value
        actual = chain.run(x, [1, 2, 3])
        with use_backend("torch"):
            assert torch.equal(actual, Chain(Clip(value), Round(step + 1), Gauss(value)).run(x, [1, 2, 3]))
        assert_scales(power, 2**value)
    assert kernel.kernel_for.cache_info().misses == built


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


ARRAY, TENSOR = np.array([2.0]), torch.tensor(2.0)
OBSTACLES = {
    "atan": lambda x: torch.atan(x),
    "shape": lambda x: x / x.shape[0],
    "reduces with max": lambda x: x / x.max(),
    "value of a tensor": lambda x: x * float(TENSOR),
    "ndarray": lambda x: x * ARRAY[0],
    "uses tensor": lambda x: x * torch.tensor(2.0),
    "autograd.Function Halve": lambda x: Halve.apply(x),
    "arguments that do not fuse": lambda x: torch.round(x, decimals=1),
    "next_key": lambda x: x + normal((3,), next_key()),
    "randn_like": lambda x: x + torch.randn_like(x),
    "random": lambda x: x + random.random(),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_traced_still_runs_and_says_why(reason):
    def outcome(function):
        torch.manual_seed(1)
        random.seed(1)
        x = X.clone().requires_grad_()
        with noise_scope(3):
            y = function(x) + function(x)
        return y, torch.autograd.grad(y.sum(), x)

    chain = Chain(Formula(OBSTACLES[reason]))
    torch.testing.assert_close(outcome(chain), outcome(OBSTACLES[reason]))
    assert "unfused" in chain.describe() and reason in chain.describe()


def test_a_formula_with_side_effects_runs_once_for_each_call():
    class Count(Elementwise):
        calls = 0

        def formula(self, x, noise):
            self.calls += 1
            return x * self.calls

    seen = []
    chain = Chain(Count(), Formula(lambda x: seen.append(x) or x))
    assert [chain(X)[0].item() for _ in range(3)] == [1, 2, 3]
    assert [x[0].item() for x in seen] == [1, 2, 3]


def test_a_mistake_in_a_formula_raises_its_own_error():
    with pytest.raises(ZeroDivisionError):
        Formula(lambda x: x * (1 / len("")))(X)
    with pytest.raises(TypeError, match="returned None"):
        Formula(lambda x: None)(X)
    with pytest.raises(NotImplementedError, match="must define formula"):
        Elementwise()(X)
