"""Noticing the operations in which a weight meets the data without being a product that a chip could take."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from analognn.graph.model.index import ModelIndex
from analognn.graph.recording import op_tables
from analognn.graph.recording.find_products import is_layer, is_matrix, weight_operand
from analognn.graph.recording.provenance import Origin


def may_use_a_weight(func: Any, tensors: Sequence[Tensor]) -> bool:
    """For an operation on data alone."""
    return is_layer(func) or nn.Parameter in map(type, tensors)


def digital_uses(
    index: ModelIndex, func: Any, name: str, args: Any, kwargs: Any, operands: Sequence[tuple[Tensor, Origin]]
) -> Iterator[tuple[str, str | None]]:
    """The kind of each use in an operation that is no product for a chip, with the parameter's name if it has one."""
    if name == "scaled_dot_product_attention" and operands[0][1].kind == "data":  # with learned keys or values
        yield from (("parameter", origin.parameters[0].name) for _, origin in operands[1:3] if origin.kind == "weight")
    if (
        name in op_tables.NOT_PRODUCTS
        or not operands
        or (op_tables.writes_first(func, kwargs) and operands[0][1].parameters)
    ):
        return
    has_plain_data = any(origin.kind == "data" and not origin.parameters for _, origin in operands)
    meets_data = has_plain_data or any(origin.is_looked_up for _, origin in operands)
    weight = weight_operand(func, args, kwargs)
    contracts = name in op_tables.CONTRACTIONS or (name == "einsum" and _sums(args[0]))
    for position, (tensor, origin) in enumerate(operands):
        if origin.is_looked_up:
            if has_plain_data and (tensor is weight or (position > 0 and contracts)):
                yield "parameter", origin.parameters[0].name
        elif origin.parameters and name in op_tables.EXPORTS and is_matrix(tensor):
            yield "exported", origin.parameters[0].name
        elif origin.parameters and meets_data:
            if is_matrix(tensor) or tensor is weight or (contracts and not origin.batched):
                yield "parameter", origin.parameters[0].name
        elif origin.kind == "data" and not origin.parameters:
            may_be_weight = tensor is weight or (position > 0 and (contracts or name == "addmm"))
            if origin.is_argument and may_be_weight and (tensor is weight or _is_like_a_weight(tensor, index)):
                yield "argument", None
            elif isinstance(tensor, nn.Parameter) and is_matrix(tensor) and not origin.is_argument:
                yield "unregistered", None
            elif tensor is weight:
                yield "activation", None


def _sums(equation: Any) -> bool:
    factors, arrow, result = str(equation).partition("->")
    return any(index.isalpha() and factors.count(index) > 1 and not (arrow and index in result) for index in factors)


def _is_like_a_weight(tensor: Tensor, index: ModelIndex) -> bool:
    shapes = {held.real().shape for held in index.held if held.kind == "parameter"}
    return tensor.dim() == 2 and (tensor.shape in shapes or tensor.shape[::-1] in shapes)
