"""Products with a stack of weight matrices, as in a mixture of experts. Each matrix is a layer of its own."""

from __future__ import annotations

import itertools
import math
import string
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from analognn.graph.recording.find_products import Operands, factors_of, operation_name
from analognn.graph.recording.provenance import Origin, with_view


class ExpertProducts(NamedTuple):
    """An operation, restated as `join` of some products, each with the origin of its weight."""

    parts: list[tuple[Operands, Origin]]
    join: Callable[[Sequence[Tensor]], Tensor]


def split_by_expert(
    func: Any, args: Any, kwargs: dict[str, Any], origin: Callable[[Tensor], Origin]
) -> ExpertProducts | None:
    name = operation_name(func)
    if kwargs.get("out") is not None or getattr(func, "__name__", "").endswith("mm_"):
        return None
    if name in ("matmul", "bmm", "baddbmm"):
        left, right = factors_of(func, args, kwargs)
        split = _matmul(left, right, origin)
        if split is None or name != "baddbmm":
            return split
        added, alpha, beta = args[0] if args else kwargs["input"], kwargs.get("alpha", 1), kwargs.get("beta", 1)
        return ExpertProducts(split.parts, lambda ys: alpha * split.join(ys) + (beta * added if beta else 0))
    if name == "einsum" and isinstance(args[0], str):
        factors = args[1] if isinstance(args[1], list | tuple) else args[1:]
        return _einsum(args[0], factors, origin) if len(factors) == 2 else None
    if name.lstrip("_").startswith("grouped_mm") and len(args) >= 2:
        named = dict(zip(("offs", "bias", "out_dtype"), args[2:], strict=False)) | kwargs
        if named.get("bias") is None and named.get("out_dtype") is None:
            offsets = named.get("offs")
            return _matmul(args[0], args[1], origin) if offsets is None else _grouped(args[0], args[1], offsets, origin)
    return None


def _is_stack(weight: Tensor, x: Tensor, origin: Callable[[Tensor], Origin]) -> bool:
    own, other = origin(weight), origin(x)
    is_weight = own.picks is not None or (own.kind == "weight" and not own.batched)
    return weight.dim() > 2 and weight.numel() > 0 and is_weight and (other.kind != "weight" or other.batched)


def _origin_of(stack: Origin, weight: Tensor, position: int, expert: int) -> Origin:
    """Of one matrix. `position` counts through the leading axes of `weight`."""
    index = [expert] if stack.picks is not None else _unravelled(position, weight.shape[:-2])
    for at in index:
        stack = with_view(stack, ("__getitem__", (at,), None))
    return replace(stack, kind="weight", picks=None, expert=expert)


def _unravelled(position: int, sizes: Sequence[int]) -> list[int]:
    return [position // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]


def _grouped(x: Tensor, weight: Tensor, offsets: Tensor, origin: Callable[[Tensor], Origin]) -> ExpertProducts | None:
    """The rows of `x` up to each offset go through one matrix."""
    if not _is_stack(weight, x, origin) or x.dim() != 2 or origin(weight).picks is not None:
        return None
    ends, matrices = offsets.tolist(), weight.unbind()
    parts = [
        (Operands(x[start:end], matrices[expert], transposed=True), _origin_of(origin(weight), weight, expert, expert))
        for expert, (start, end) in enumerate(itertools.pairwise([0, *ends]))
        if end > start
    ]
    return (
        ExpertProducts(parts, lambda ys: torch.cat([*ys, ys[0].new_zeros(len(x) - ends[-1], weight.shape[2])]))
        if parts
        else None
    )


def _matmul(left: Tensor, right: Tensor, origin: Callable[[Tensor], Origin]) -> ExpertProducts | None:
    rows, columns = "n" * (left.dim() > 1), "m" * (right.dim() > 1)
    return _einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", (left, right), origin)


def _einsum(equation: str, factors: Sequence[Tensor], origin: Callable[[Tensor], Origin]) -> ExpertProducts | None:
    side = next((side for side in (1, 0) if _is_stack(factors[side], factors[1 - side], origin)), None)
    if side is None or "->" not in equation or origin(factors[1 - side]).kind == "buffer":
        return None
    *terms, result = _spelled_out(equation, factors)
    weight, x, indices, term = factors[side], factors[1 - side], terms[side], terms[1 - side]
    leading, last = indices[:-2], indices[-2:]
    row = next((index for index in last if index in term and index not in result), "")
    column = next((index for index in last if index not in term and index in result), "")
    if not (row and column) or len(set(indices)) < len(indices) or len(set(term)) < len(term):
        return None
    # An axis along which the stack is only broadcast belongs to the data alone.
    sizes = {index: size for index, size in zip(leading, weight.shape, strict=False) if size > 1 or index not in term}
    stacked, rest = "".join(sizes), "".join(index for index in term if index not in sizes and index != row)
    x = torch.einsum(f"{term}->{''.join(index for index in stacked if index in term)}{rest}{row}", x)
    x = x[tuple(slice(None) if index in term else None for index in stacked)]
    x = x.expand(*sizes.values(), *x.shape[len(sizes) :])
    inputs, matrices = x.reshape(math.prod(sizes.values()), *x.shape[len(sizes) :]), weight.flatten(0, -3)
    stack, positions = origin(weight), defaultdict[int, list[int]](list)
    if stack.picks is not None and len(stack.picks) != len(matrices):
        return None
    for position, expert in enumerate(range(len(matrices)) if stack.picks is None else stack.picks.tolist()):
        positions[expert].append(position)
    # Gathered copies of a matrix are equal, so the first serves them all, and takes their gradient.
    chosen = matrices.unbind() if stack.picks is None else matrices[[own[0] for own in positions.values()]].unbind()
    parts = [
        (Operands(inputs[own], matrix, transposed=last[0] == row), _origin_of(stack, weight, own[0], expert))
        for (expert, own), matrix in zip(positions.items(), chosen, strict=True)
    ]
    order = torch.tensor([position for own in positions.values() for position in own], device=x.device).argsort()

    def join(ys: Sequence[Tensor]) -> Tensor:
        y = torch.cat(list(ys))[order]
        return torch.einsum(f"{stacked}{rest}{column}->{result}", y.reshape(*sizes.values(), *y.shape[1:])).contiguous()

    return ExpertProducts(parts, join)


def _spelled_out(equation: str, factors: Sequence[Tensor]) -> list[str]:
    """The terms of the factors and of the result, with letters for each ellipsis."""
    *terms, result = equation.replace(" ", "").replace("->", ",").split(",")
    counts = [factor.dim() - len(term) + 3 if "..." in term else 0 for term, factor in zip(terms, factors, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(counts)]
    spelled = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, counts, strict=True)]
    return [*spelled, result.replace("...", spare)]
