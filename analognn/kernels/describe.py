"""Plans and formulas in words."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from analognn._torch_private import has_global_hooks, has_hooks
from analognn.kernels.context import backend_for
from analognn.kernels.elementwise import operand_parameters
from analognn.kernels.ir.autodiff import gradients
from analognn.kernels.ir.expr import Expr, leaf, ordered, rewrite, value_edges
from analognn.kernels.ir.loop import OPERATORS
from analognn.kernels.runtime.chain_plan import Planned, plan_of
from analognn.kernels.runtime.fused_group import FusedGroup
from analognn.kernels.runtime.members import Item, Member, Through, members_of
from analognn.kernels.runtime.unfused import ChainStep, Detour, Other, Single
from analognn.kernels.runtime.variant import Signature, Variant, signature_of
from analognn.kernels.trace.tracer import TensorOperand

_CPU = torch.device("cpu")
_BINDING = {"or": 1, "xor": 1, "and": 1, "lt": 1, "le": 1, "eq": 1, "ne": 1, "shl": 1, "shr": 1}
_BINDING |= {"add": 2, "sub": 2, "mul": 3, "div": 3}
_PREFIX, _ATOM = 4, 5
_NAMES = {"clamp_min": "max", "maximum": "max", "clamp_max": "min", "minimum": "min"}
_REPEAT_CHARACTERS = 24  # a shared part that is longer gets a name


def describe(steps: Sequence[ChainStep], obstacles: dict[Member, str] | None = None) -> str:
    return " -> ".join(_step(step, obstacles or {}) for step in steps) or "nothing"


def _step(step: ChainStep, obstacles: dict[Member, str]) -> str:
    if isinstance(step, Detour):
        return f"StraightThrough({describe(step.steps, obstacles)})"
    if isinstance(step, Single):
        return f"{_listed([step.member])} (unfused: its formula {' '.join(obstacles[step.member].split())})"
    if isinstance(step, Other):
        return f"{_listed([step.member])} (unfused: {_why_called(step.member.module)})"
    assert isinstance(step, FusedGroup)
    variant = _current(step)
    if variant.obstacles:
        return describe(step.pieces(variant), variant.obstacles)
    backend = backend_for(step.device or _CPU)
    if backend == "torch" or step.setback:
        return f"{_listed(step.items)} (unfused: {step.setback or 'on the torch back end'})"
    return f"{_listed(step.items)} (fused, {backend})"


def _why_called(module: nn.Module) -> str:
    if not isinstance(module, Planned):
        return "not an Elementwise"
    return "it has hooks" if has_hooks(module) or has_global_hooks() else "it has its own forward"


def _listed(items: Sequence[Item]) -> str:
    return " + ".join(
        f"StraightThrough({_listed(item.items)})" if isinstance(item, Through) else type(item.module).__name__
        for item in items
    )


def _current(fused_group: FusedGroup) -> Variant:
    if fused_group.variants:
        return fused_group.variant(
            fused_group.variants[0].dtype, fused_group.device or _CPU, fused_group.variants[0].signature
        )
    return fused_group.traced(torch.float32, fused_group.device or _CPU, _assumed(fused_group.members))


def _assumed(members: Iterable[Member]) -> Signature:
    """For effects that have not run: each operand that must come from somewhere is a tensor."""
    return tuple(
        tuple(
            (parameter.name, TensorOperand(False))
            for parameter in operand_parameters(member.module)
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            and (member.needs_input or parameter.default is inspect.Parameter.empty)
        )
        for member in members
    )


def formula_text(effect: nn.Module, operands: dict[str, Any] | None = None) -> tuple[str, str] | None:
    """Write out the formula of an effect. Numbers appear with their present values, and tensors by name.

    Args:
        effect: An effect, or a chain of effects.
        operands: Those of a call, as `observe` gives them.

    Returns:
        The formula in `x` and its derivative, or None if it cannot be traced.

    Example:
        >>> ann.kernels.formula_text(ann.nn.GaussianNoise(0.5))
        ('x + 0.5 * normal', '1')
    """
    if not isinstance(effect, Planned):
        return None
    items = plan_of(effect).items
    members = list(members_of(items))
    if not members or not all(member.is_effect for member in members):
        return None
    signature = _assumed(members)
    if operands is not None:
        given = signature_of(operands)
        signature = tuple(tuple(pair for pair in given if m.names is None or pair[0] in m.names) for m in members)
    variant = FusedGroup(items).traced(torch.float32, _CPU, signature)
    if variant.obstacles:
        return None
    output, x = variant.output, leaf("tensor", torch.float32, 0)
    slope = gradients(output, x.const(1), [x]).get(x, x.const(0))
    tensors = ["x", *(source if isinstance(source, str) else _label(source[2]) for _, source in variant.tensors)]
    forward, derivative = rewrite([output, slope], lambda node: _simplified(node, variant.numbers))
    return _written(forward, tensors, variant.keys), _written(derivative, tensors, variant.keys)


def _label(key: object) -> str:
    return key if isinstance(key, str) and key.isidentifier() else f"setting[{key}]"


def _equals(node: Expr, value: float) -> bool:
    return node.op == "const" and node.value == value


def _simplified(node: Expr, numbers: Sequence[float]) -> Expr | None:
    """Algebra for the reader. The kernels do none of it, since it would change their rounding."""
    if node.op == "number":
        return node.const(numbers[node.value])
    if node.op in ("through", "detach"):
        return node.args[0]
    if node.op == "neg" and node.args[0].op == "const":
        return node.const(-node.args[0].value)
    if node.op == "where" and node.args[1] is node.args[2]:
        return node.args[1]
    if node.op == "where":
        return _as_limit(node)
    if node.op == "lt" and node.args[0].op == "const" and node.args[1].op == "maximum":
        limit, (x, floor) = node.args[0], node.args[1].args
        return limit < x if floor.op == "const" and floor.value <= limit.value else None
    if node.op not in ("add", "sub", "mul", "div"):
        return None
    a, b = node.args
    if a.op == b.op == "const" and not (node.op == "div" and b.value == 0):
        return node.const(getattr(a.value, f"__{'truediv' if node.op == 'div' else node.op}__")(b.value))
    if node.op == "mul" and b.op == "const" and b.value != 1:
        return b * a
    neutral = 0 if node.op in ("add", "sub") else 1
    if _equals(b, neutral):
        return a
    return b if _equals(a, neutral) and node.op in ("add", "mul") else None


def _as_limit(where: Expr) -> Expr | None:
    """Clipping is written with `where`, so that the bound itself passes the gradient."""
    condition, bound, x = where.args
    if condition.op != "lt":
        return None
    low, high = condition.args
    if low is x and high is bound:
        return x.apply("maximum", bound)
    if low is bound and (high is x or (x.op == "maximum" and high is x.args[0])):
        return x.apply("minimum", bound)
    return None


def _written(root: Expr, tensors: list[str], draws: int) -> str:
    nodes = ordered([root], value_edges)
    uses = collections.Counter(arg for node in nodes for arg in node.args)
    texts: dict[Expr, tuple[str, int]] = {}
    definitions: list[str] = []
    for node in nodes:
        if node.op == "tensor":
            texts[node] = tensors[node.value], _ATOM
        elif node.op == "noise":
            texts[node] = node.value[0] + (str(node.value[1] + 1) if draws > 1 else ""), _ATOM
        else:
            texts[node] = _operation(node, [texts[arg] for arg in node.args])
        if uses[node] > 1 and len(texts[node][0]) > _REPEAT_CHARACTERS:
            definitions.append(f"t{len(definitions) + 1} = {texts[node][0]}")
            texts[node] = f"t{len(definitions)}", _ATOM
    return texts[root][0] + (", with " + "; ".join(definitions) if definitions else "")


def _operation(node: Expr, args: list[tuple[str, int]]) -> tuple[str, int]:
    def bound(i: int, binding: int) -> str:
        return args[i][0] if args[i][1] >= binding else f"({args[i][0]})"

    if node.op == "const":
        return f"{node.value:.6g}" if node.dtype.is_floating_point else str(node.value), _ATOM
    if node.op == "cast":
        return args[0]
    if node.op in ("neg", "not"):
        return ("-" if node.op == "neg" else "~") + bound(0, _ATOM), _PREFIX
    if node.op in ("lt", "le") and node.args[0].op == "const":
        return f"{bound(1, 2)} {'>' if node.op == 'lt' else '>='} {args[0][0]}", 1
    if node.op in OPERATORS:
        binding = _BINDING[node.op]
        return f"{bound(0, max(binding, 2))} {OPERATORS[node.op]} {bound(1, binding + 1)}", binding
    return f"{_NAMES.get(node.op, node.op)}({', '.join(text for text, _ in args)})", _ATOM
