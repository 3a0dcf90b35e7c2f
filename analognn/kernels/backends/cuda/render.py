"""Write a loop as a Triton kernel."""

from __future__ import annotations

import struct
from typing import NamedTuple

from analognn.kernels.ir.expr import BOOL, DOUBLE, FLOAT, INT, Expr, ordered, rewrite, where
from analognn.kernels.ir.float32_math import APPROXIMATIONS
from analognn.kernels.ir.loop import INDEX, OPERATORS, Loop, Unsupported

BLOCK = 1024
_TYPES = {BOOL: "tl.int1", INT: "tl.int32", FLOAT: "tl.float32", DOUBLE: "tl.float64"}
_BITS = {FLOAT: "tl.int32", DOUBLE: "tl.int64"}


class Access(NamedTuple):
    """How a kernel finds its elements. Sizes and strides are arguments, so that a new batch size compiles nothing."""

    rank: int
    strided: tuple[bool, ...]  # for each input and then the noise's index: whether it is out of the loop's order


def kernel_source(loop: Loop, access: Access) -> tuple[str, dict[str, str]]:
    """The kernel, and the Triton type of each of its parameters in order."""
    outputs = rewrite(loop.lowered()[1], _without_library)
    tensors = [*loop.inputs, *outputs]
    signature = {f"t{i}": {INT: "*u8", FLOAT: "*fp32", DOUBLE: "*fp64"}[node.dtype] for i, node in enumerate(tensors)}
    # Numbers travel as bits, since Triton would narrow a Python float to float32.
    signature |= {f"number{i}": "i64" for i in range(loop.numbers)}
    signature |= {f"key{i}_{half}": "i32" for i in range(loop.keys) for half in (0, 1)}
    signature["count"] = "i32"
    lines = [f"first = tl.program_id(0) * {BLOCK}", f"i = first + tl.arange(0, {BLOCK})", "inside = i < count"]
    if any(access.strided):
        lines.append(f"p{access.rank - 1} = i")
        for axis in range(access.rank - 1):
            signature[f"size{axis}"] = "i32"
            rest = f"p{access.rank - 1}"
            lines += [f"p{axis} = {rest} % size{axis}", f"{rest} = {rest} // size{axis}"]
    places = {}
    for stream, (node, strided) in enumerate(zip([*loop.inputs, INDEX], access.strided, strict=True)):
        axes = range(access.rank if strided else 0)
        signature |= {f"stride{stream}_{axis}": "i64" for axis in axes}
        places[node] = " + ".join(f"p{axis}.to(tl.int64) * stride{stream}_{axis}" for axis in axes) or "i"

    names: dict[Expr, str] = {}
    for node in ordered(outputs):
        if node is INDEX:
            text = f"({places[node]}).to(tl.int32)"
        elif node in places:
            where_from = "" if node in loop.scalars else f" + ({places[node]}), mask=inside, other=0"
            text = f"tl.load(t{loop.inputs.index(node)}{where_from}).to({_TYPES[node.dtype]})"
        else:
            text = _operation(node, [names[arg] for arg in node.args])
        if not node.args and node is not INDEX and (node not in places or node in loop.scalars):
            text = f"tl.broadcast_to({text}, ({BLOCK},))"  # the interpreter mistypes a scalar condition
        names[node] = f"v{len(names)}"
        lines.append(f"{names[node]} = {text}")
    for stream, node in enumerate(outputs, len(loop.inputs)):
        value = names[node] + (".to(tl.uint8)" if node.dtype == INT else "")
        lines.append(f"tl.store(t{stream} + i, {value}, mask=inside)")
    parameters = [name if kind[0] == "*" else f"{name}: tl.int{kind[1:]}" for name, kind in signature.items()]
    return f"def effects({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines), signature


def _without_library(node: Expr) -> Expr | None:
    """Triton has these only in NVIDIA's library, which its interpreter cannot run, so they could not be tested."""
    if node.op in APPROXIMATIONS and node.op not in ("exp", "exp2", "log", "log2", "sin", "cos", "erf"):
        raise Unsupported(f"the triton back end has no {node.op} in float64")
    if node.op == "round":
        (x,), whole = node.args, 2.0 ** (23 if node.dtype == FLOAT else 52)  # from here on, every float is whole
        return where(x.abs() < whole, (x.abs() + whole - whole).copysign(x), x)
    if node.op == "trunc":
        return node.args[0].abs().apply("floor").copysign(node.args[0])
    return None


def _constant(node: Expr) -> str:
    if not node.dtype.is_floating_point:
        return f"tl.full((), {node.value}, {_TYPES[node.dtype]})"
    # By its bits, which keeps the sign of zero, and infinity and NaN.
    (bits,) = struct.unpack("q", struct.pack("d", node.value))
    return f"tl.full((), {bits}, tl.int64).to(tl.float64, bitcast=True).to({_TYPES[node.dtype]})"


def _operation(node: Expr, args: list[str]) -> str:
    op, kind = node.op, _TYPES[node.dtype]
    if op == "const":
        return _constant(node)
    if op == "number":
        return f"tl.cast(number{node.value}, tl.int64).to(tl.float64, bitcast=True).to({kind})"
    if op == "key":
        return f"tl.cast(key{node.value[0]}_{node.value[1]}, tl.int32)"
    if op in ("div", "sqrt") and node.dtype == FLOAT:  # the plain ones are approximations, which would move ties
        return f"tl.{op}_rn({', '.join(args)})"
    if op in OPERATORS:
        return f" {OPERATORS[op]} ".join(args)
    if op in ("cast", "bitcast"):
        return f"{args[0]}.to({kind}, bitcast={op == 'bitcast'})"
    if op == "neg":
        return f"{args[0]} * -1"  # Triton's minus subtracts from zero, and so loses the sign of zero
    if op == "not":
        return f"{args[0]} == 0" if node.dtype == BOOL else f"{args[0]} ^ -1"
    if op == "copysign":
        size, sign = (f"{arg}.to({_BITS[node.dtype]}, bitcast=True)" for arg in args)
        return f"({sign} ^ (({sign} ^ {size}) & {2 ** (8 * node.dtype.itemsize - 1) - 1})).to({kind}, bitcast=True)"
    return f"tl.{op}({', '.join(args)})"
