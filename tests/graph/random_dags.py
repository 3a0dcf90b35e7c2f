"""Random models with random edits, and an oracle that applies the same edits by hand in plain autograd."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

import analognn as ann

WIDTH = 4


class Gate(nn.Module):
    def forward(self, x, *, gate):
        return x * torch.sigmoid(gate)


class Node(NamedTuple):
    name: str  # as selectors have it
    kind: str
    operands: tuple[int, ...]  # values 0 and 1 are the inputs, and value i + 2 is the result of node i
    path: str = ""


class RandomModel(nn.Module):
    def __init__(self, rng, size):
        super().__init__()
        self.nodes, counts, pool = [], Counter(), [0, 1]
        makers = {
            "linear": lambda: nn.Linear(WIDTH, WIDTH),
            "tanh": nn.Tanh,
            "block": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Softplus()),
            "relu": lambda: nn.LeakyReLU(0.3, inplace=True),
            "gate": Gate,
        }
        for number in range(size):
            kind = rng.choice([*makers, "linear", "add", "mul", "add_"])
            operands = [rng.choice(pool[-4:]) for _ in range(2 if kind in ("gate", "add", "mul", "add_") else 1)]
            if kind in ("relu", "add_"):  # writes to the newest value, which autograd must not have saved
                if not self.nodes or self.nodes[-1].kind not in ("linear", "add"):
                    kind, operands = "linear", operands[:1]
                else:
                    operands[0] = pool.pop()
            path = kind.rstrip("_")
            if kind in makers:
                earlier = [node.path for node in self.nodes if node.kind == kind]
                path = rng.choice(earlier) if earlier and rng.random() < 0.3 else f"m{number}"
                if not hasattr(self, path):
                    self.add_module(path, makers[kind]())
            counts[path] += 1
            self.nodes.append(Node(f"{path}#{counts[path]}", kind, tuple(operands), path))
            pool.append(number + 2)
        self.results = pool[-1], rng.choice(pool[:-1])
        self.nodes = tuple(self.nodes)  # a list could change, and the model would not be replayed
        self.double()

    def compute(self, node, operands, call):
        match node.kind:
            case "add":
                return operands[0] + operands[1]
            case "add_":
                return operands[0].add_(operands[1])
            case "mul":
                return operands[0] * operands[1]
            case "gate":
                return call(node.path, (operands[0],), {"gate": operands[1]})
        return call(node.path, (operands[0],), {})

    def forward(self, x, *, other):
        values = [x, other]
        for node in self.nodes:
            operands = [values[i] for i in node.operands]
            values.append(self.compute(node, operands, lambda path, a, k: getattr(self, path)(*a, **k)))
        return {"main": values[self.results[0]], "extra": [values[self.results[1]]]}


class Bend(ann.nn.Elementwise):
    def formula(self, x, noise):
        return x + 0.3 * torch.sin(x)


def _rounded(x):
    return ((x * 7).round() / 7 - x).detach() + x


# Each effect, and the same in plain torch. For noise, the oracle is told what was drawn.
EFFECTS = {
    "bend": (Bend, lambda x: x + 0.3 * torch.sin(x)),
    "clamp": (lambda: ann.nn.Clamp(-0.83, 0.91), lambda x: x.clamp(-0.83, 0.91)),
    "round": (lambda: ann.precision.ReducePrecision(7), _rounded),
    "foreign": (lambda: nn.ELU(inplace=True), nn.functional.elu),
    "noise": (lambda: ann.nn.GaussianNoise(0.1), None),
}


@dataclass
class Edit:
    action: str  # splice, grad, detach, rule or route
    site: tuple
    effect: str = ""
    source: tuple = ()
    modules: list = field(default_factory=list)


def _site(site):
    return getattr(ann, site[0])(*site[1:])


def _cosine_rule(grad, call):
    return grad * torch.cos(call.inputs[0])


def edit_randomly(net, rng, count, actions=("splice", "splice", "grad", "detach", "rule", "route")):
    """Make random edits, and return their descriptions. No two of them share a copy of a module."""
    model, edits = net.source, []
    edges = [(model.nodes[i - 2].name, node.name) for node in model.nodes for i in node.operands if i >= 2]
    for _ in range(count):
        action, node, effect = rng.choice(actions), rng.choice(model.nodes), rng.choice([*EFFECTS])
        sites = [("before", node.name), ("after", node.name), *[("between", *edge) for edge in edges[:1]]]
        sites += [("between", *rng.choice(edges))] if edges else []
        sites += [("param", name) for name, _ in model.named_parameters() if name.startswith(node.path + ".")][:1]
        edit = Edit(action, rng.choice(sites), effect)
        if action == "rule":
            if node.kind not in ("linear", "tanh", "relu"):
                continue
            edit.site, handle = ("node", node.name), net.set_backward(node.name, _cosine_rule)
        elif action == "detach":
            handle = net.detach(_site(edit.site))
        elif action == "route":
            edit.source, edit.site = ("after", rng.choice(model.nodes).name), ("after", node.name)
            try:
                handle = net.route(_site(edit.source), _site(edit.site), EFFECTS[effect][0]())
            except ann.GraphError as error:
                assert "cycle" in str(error)
                continue
        else:
            site = _site(edit.site)
            handle = net.splice(ann.grad(site) if action == "grad" else site, EFFECTS[effect][0]())
        edit.modules = handle.modules
        edits.append(edit)
    return edits


class _OnGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, function):
        ctx.function = function
        ctx.set_materialize_grads(False)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None if grad is None else ctx.function(grad), None


class Oracle:
    """Follows the documented order of sites. `draws` has the noise that each copy of an effect added."""

    def __init__(self, model, edits, draws):
        self.model, self.edits, self.draws = model, edits, draws

    def effect(self, edit, slot):
        return EFFECTS[edit.effect][1] or (lambda x: x + self.draws[edit.modules[slot]])

    def at(self, site, x, slot=0):
        here = defaultdict(list)
        for edit in self.edits:
            here[edit.action] += [edit] if edit.site == site else []
        for edit in here["splice"]:
            x = self.effect(edit, slot)(x)
        for edit in reversed(here["grad"]):
            x = _OnGradient.apply(x, self.effect(edit, slot))
        self.targets += [(edit, x) for edit in here["route"]]
        x = x.detach() if here["detach"] else x
        if any(edit.source == site for edit in self.edits):
            self.sources[site] = torch.zeros_like(x, requires_grad=True)
            x = x + self.sources[site]
        return x

    def forward(self, x, other):
        self.targets, self.sources = [], {}
        model, values = self.model, [x, other]
        params = {name: self.at(("param", name), value) for name, value in model.named_parameters()}

        def call(path, args, kwargs):
            own = {name.removeprefix(path + "."): p for name, p in params.items() if name.startswith(path + ".")}
            return torch.func.functional_call(getattr(model, path), own, args, kwargs)

        for node in model.nodes:
            entering = {}
            for slot, i in enumerate(dict.fromkeys(node.operands)):
                value = self.at(("between", model.nodes[i - 2].name, node.name), values[i]) if i >= 2 else values[i]
                entering[i] = self.at(("before", node.name), value, slot)
            operands = [entering[i].clone() for i in node.operands]
            if any(edit.site == ("node", node.name) for edit in self.edits):
                slope = operands[0] * torch.cos(operands[0].detach())
                result = model.compute(node, [operands[0].detach().clone()], call) + (slope - slope.detach())
            else:
                result = model.compute(node, operands, call)
            values.append(self.at(("after", node.name), result))
        return {"main": values[model.results[0]], "extra": [values[model.results[1]]]}

    def step(self, x, other):
        """A route is a term in the loss, linear in its target. Each pass settles at least one more route."""
        leaves, found = [x, other, *self.model.parameters()], {}
        for _ in range(1 + sum(edit.action == "route" for edit in self.edits)):
            result = self.forward(x, other)
            total = loss_of(result)
            for edit, target in self.targets:
                if found.get(edit.source) is not None and target.requires_grad:
                    total = total + (target * self.effect(edit, 0)(found[edit.source])).sum()
            grads = gradients(total, [*leaves, *self.sources.values()])
            found = dict(zip(self.sources, grads[len(leaves) :], strict=True))
        return result, grads[: len(leaves)]


def loss_of(result):
    return torch.sin(result["main"]).sum() + torch.cos(result["extra"][0]).sum()


def gradients(loss, leaves):
    return list(torch.autograd.grad(loss, leaves, allow_unused=True)) if loss.requires_grad else [None] * len(leaves)


def case(seed, edits, own_code=False, **options):
    """A network, its edits, and inputs of another batch size than the recorded one.

    With `own_code`, every container has a hook, so that none is replayed.
    """
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = RandomModel(rng, rng.randint(3, 12))
    net = ann.record(model, torch.randn(1, WIDTH).double(), {"other": torch.randn(1, WIDTH).double()})
    inputs = [torch.randn(5, WIDTH, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    made = edit_randomly(net, rng, edits, **options)
    for module in model.modules() if own_code else ():
        if isinstance(module, RandomModel | nn.Sequential):
            module.register_forward_hook(lambda *_: None)
    assert ("own code" in net.summary()) == own_code
    return net, made, inputs
