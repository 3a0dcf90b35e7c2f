"""Recognising a product with a weight matrix by the operation, whatever class of layer it is in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from analognn.graph.recording.provenance import Origin

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
_LAYERS = {
    "linear": _CONVOLUTION[:3],
    **{f"conv{n}d": _CONVOLUTION for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": _TRANSPOSED for n in (1, 2, 3)},
}


@dataclass
class Operands:
    """An operation, restated as `finish(product(x, weight, bias))`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    transposed: bool = False
    groups: int = 1
    options: dict[str, Any] = field(default_factory=dict)
    finish: Callable[[Tensor], Tensor] | None = None


@functools.lru_cache(maxsize=4096)
def operation_name(func: Any) -> str:
    """One name for all spellings: `torch.add`, `x + y`, `y + x` and `x.add_(y)` are all "add"."""
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "property") + ("" if name == "__get__" else "=")
    if name.startswith("__") and name.endswith("__"):
        name = name[2:-2]
        if name[1:] in ("add", "sub", "mul", "div", "truediv", "floordiv", "pow", "mod", "matmul", "and", "or", "xor"):
            name = name[1:] if name[0] in "ri" else name
    name = name.rstrip("_").removeprefix("linalg_")
    return "div" if name == "truediv" else name


def is_matrix(tensor: Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) > 1


def find_operands(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], origin: Callable[[Tensor], Origin]
) -> Operands | None:
    name = operation_name(func)
    if kwargs.get("out") is not None or func is Tensor.addmm_:
        return None
    if name in _LAYERS:
        named = dict(zip(_LAYERS[name], args, strict=False), **kwargs)
        x, weight, bias = named.pop("input"), named.pop("weight"), named.pop("bias", None)
        if origin(weight).kind != "weight" or weight.dim() < 2:
            return None
        return Operands(x, weight, bias, "transpose" in name, named.pop("groups", 1), named)
    if name in ("matmul", "mm", "mv"):
        left, right = factors_of(func, args, kwargs)
        return _matrix_product(left, right, origin)
    if name == "addmm" and len(args) + len(kwargs.keys() - {"alpha", "beta"}) == 3:
        return _addmm(dict(zip(("input", "mat1", "mat2"), args, strict=False), **kwargs), origin)
    if name == "einsum" and isinstance(args[0], str):
        factors = args[1] if isinstance(args[1], list | tuple) else args[1:]
        return _einsum(args[0], factors, origin) if len(factors) == 2 else None
    return None


def factors_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    named = [kwargs[key] for key in ("input", "mat1", "batch1", "other", "mat2", "batch2", "vec") if key in kwargs]
    factors = [factor for factor in (*args, *named) if isinstance(factor, Tensor)][-2:]
    return factors[::-1] if func is Tensor.__rmatmul__ else factors


def _multiplies(weight: Tensor, x: Tensor, origin: Callable[[Tensor], Origin]) -> bool:
    # Two weights (a low-rank update), or a weight and a buffer (a power iteration), only compute another weight.
    other = origin(x)
    is_signal = other.kind in ("data", "constant") or other.batched or x.dim() > 2
    return origin(weight).kind == "weight" and weight.dim() == 2 and is_signal


def _matrix_product(left: Tensor, right: Tensor, origin: Callable[[Tensor], Origin]) -> Operands | None:
    if _multiplies(right, left, origin):
        return Operands(left, right, transposed=True)
    if not _multiplies(left, right, origin):
        return None
    if right.dim() == 1:
        return Operands(right, left)
    return Operands(right.mT, left, finish=lambda y: y.mT.contiguous())


def _addmm(named: dict[str, Any], origin: Callable[[Tensor], Origin]) -> Operands | None:
    added, left, right = named["input"], named["mat1"], named["mat2"]
    alpha, beta = named.get("alpha", 1), named.get("beta", 1)
    if origin(right).kind == "weight" and added.shape == right.shape[1:] and alpha == beta == 1:
        return Operands(left, right, added, transposed=True)
    if (operands := _matrix_product(left, right, origin)) is not None:
        inner = operands.finish or (lambda y: y)
        operands.finish = lambda y: alpha * inner(y) + (beta * added if beta else 0)
    return operands


def _einsum(equation: str, factors: Any, origin: Callable[[Tensor], Origin]) -> Operands | None:
    """Two factors, where the matrix has one index that is summed and one that is new."""
    left, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    for side in (1, 0):
        weight, x, indices, term = factors[side], factors[1 - side], terms[side], terms[1 - side]
        summed = [index for index in indices if index in term]
        if not _multiplies(weight, x, origin) or len(set(indices) - {"."}) != 2 or len(summed) != 1:
            continue
        row, column = summed[0], indices.replace(summed[0], "")
        kept = term.replace(row, "") + column
        result = result if arrow else "".join(sorted(kept))
        if len(set(term)) == len(term) and sorted(result) == sorted(kept):
            x = _rearranged(x, term, kept[:-1] + row)
            finish = functools.partial(_rearranged, source=kept, target=result)
            return Operands(x, weight, transposed=indices[0] == row, finish=finish)
    return None


def _rearranged(x: Tensor, source: str, target: str) -> Tensor:
    return x if source == target else torch.einsum(f"{source}->{target}".replace(".", "..."), x)


def is_layer(func: Any) -> bool:
    return operation_name(func) in _LAYERS


def weight_operand(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that a linear layer or a convolution is given as its weight."""
    names = _LAYERS.get(operation_name(func))
    return None if names is None else dict(zip(names, args, strict=False), **kwargs).get("weight")
