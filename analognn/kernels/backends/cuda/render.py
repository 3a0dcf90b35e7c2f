"""Write a loop as a Triton kernel."""

from __future__ import annotations

import itertools
import struct
from typing import NamedTuple

import torch

from analognn.kernels.ir.expr import BOOL, DOUBLE, FLOAT, INT, REDUCTIONS, Expr, ordered, rewrite, where
from analognn.kernels.ir.float32_math import APPROXIMATIONS
from analognn.kernels.ir.loop import INDEX, OPERATORS, Loop, Unsupported

BLOCK = 1024
_TYPES = {BOOL: "tl.int1", INT: "tl.int32", FLOAT: "tl.float32", DOUBLE: "tl.float64"}
_BITS = {FLOAT: "tl.int32", DOUBLE: "tl.int64"}
_WORDS = "tl.pointer_type(tl.int16)"


class Access(NamedTuple):
    """How a kernel finds its elements. Sizes and strides are arguments, so that a new batch size compiles nothing."""

    rank: int
    strided: tuple[bool, ...]  # for each input and then the noise's index: whether it is out of the loop's order
    dtypes: tuple[torch.dtype, ...]  # of the inputs and the outputs


class KernelSource:
    """The `text` of one kernel, and its `parameters` in order: the Triton type of each, or None for a pointer.

    Without reductions, each program does one block. With them, at most `BLOCK` programs walk over the blocks, and each
    leaves its part in `parts`. The one that takes the last `ticket` adds those up, always in the same order, and
    computes the outputs. So a statistic is one launch, and repeats to the last bit.
    """

    def __init__(self, loop: Loop, access: Access) -> None:
        self._loop, self._access, self._names = loop, access, map("v{}".format, itertools.count())
        outputs = rewrite(loop.lowered()[1], _without_library)
        reductions = [node for node in ordered(outputs) if node.op in REDUCTIONS]
        pointers = [f"t{i}" for i in range(len(access.dtypes))] + (["parts", "ticket"] if reductions else [])
        self.parameters: dict[str, str | None] = dict.fromkeys(pointers)
        # Numbers travel as bits, since Triton would narrow a Python float to float32.
        self.parameters |= {f"number{i}": "tl.int64" for i in range(loop.numbers)}
        for i in range(loop.keys):
            self.parameters |= {f"key{i}_0": "tl.int32", f"key{i}_1": "tl.int32", f"fresh{i}": "tl.int64"}
        self.parameters["count"] = "tl.int32"
        lines = [f"lane = tl.arange(0, {BLOCK})", "block = tl.program_id(0)"]
        if reductions:
            lines += self._reducing(reductions, outputs)
        else:
            names: dict[Expr, str] = {}
            lines += [*self._block(outputs, names), *self._stores(outputs, names, "i, {}, mask=inside")]
        declared = [name if kind is None else f"{name}: {kind}" for name, kind in self.parameters.items()]
        self.text = f"def effects({', '.join(declared)}):\n" + "".join(f"{line}\n" for line in _indented(lines))

    def _reducing(self, reductions: list[Expr], outputs: list[Expr]) -> list[str]:
        real, bits = _TYPES[self._loop.dtype], _BITS[self._loop.dtype]
        terms: dict[Expr, str] = {}
        start, walk, leave, gather = [], self._block([node.args[0] for node in reductions], terms), [], []
        for k, node in enumerate(reductions):
            term, place = f"tl.where(inside, {terms[node.args[0]]}, 0.0)", f"parts + {k * BLOCK}"
            part = f"tl.load({place} + lane, mask=lane < programs, other=0.0, volatile=True)"
            if node.op == "sum":
                start.append(f"r{k} = tl.full(({BLOCK},), 0, {real})")
                walk.append(f"r{k} = r{k} + {term}")
                mine, whole = f"add_up(r{k}, 0)", f"add_up({part}, 0)"
            else:  # magnitudes have the order of their bits, with NaN on top
                start.append(f"r{k} = tl.full(({BLOCK},), 0, {bits})")
                walk.append(f"r{k} = tl.maximum(r{k}, tl.abs({term}).to({bits}, bitcast=True))")
                mine, whole = (
                    f"largest({values}, 0).to({real}, bitcast=True)"
                    for values in (f"r{k}", f"{part}.to({bits}, bitcast=True)")
                )
            leave.append(f"tl.store({place} + tl.program_id(0), {mine})")
            gather.append(f"whole{k} = tl.broadcast_to({whole}, ({BLOCK},))")
        names = {node: f"whole{k}" for k, node in enumerate(reductions)}
        gather += [*self._values(outputs, names, {}), *self._stores(outputs, names, "lane, {}, mask=lane < 1")]
        return [
            "programs = tl.num_programs(0)",
            *start,
            f"while block <= (count - 1) // {BLOCK}:",
            *_indented([*walk, "block = block + programs"]),
            *leave,
            "tl.debug_barrier()",
            "if tl.atomic_add(ticket, 1) == programs - 1:",
            *_indented([*gather, "tl.store(ticket, 0)"]),
        ]

    def _block(self, roots: list[Expr], names: dict[Expr, str]) -> list[str]:
        access, lines = self._access, [f"i = block * {BLOCK} + lane", "inside = i < count"]
        if any(access.strided):
            lines.append(f"{(rest := f'p{access.rank - 1}')} = i")
            for axis in range(access.rank - 1):
                self.parameters[f"size{axis}"] = "tl.int32"
                lines += [f"p{axis} = {rest} % size{axis}", f"{rest} = {rest} // size{axis}"]
        places = {}
        for stream, (node, strided) in enumerate(zip([*self._loop.inputs, INDEX], access.strided, strict=True)):
            axes = range(access.rank if strided else 0)
            self.parameters |= {f"stride{stream}_{axis}": "tl.int64" for axis in axes}
            places[node] = " + ".join(f"p{axis}.to(tl.int64) * stride{stream}_{axis}" for axis in axes) or "i"
        return lines + self._values(roots, names, places)

    def _values(self, roots: list[Expr], names: dict[Expr, str], places: dict[Expr, str]) -> list[str]:
        """Lines that compute `roots`, given those in `names`, to which it adds."""
        loop, lines = self._loop, []
        for node in ordered(roots, lambda node: () if node in names else node.args):
            if node in names:
                continue
            is_loaded = node in loop.inputs and node not in loop.scalars
            if node is INDEX:
                text = f"({places[node]}).to(tl.int32)"
            elif node in loop.inputs:
                text = self._load(node, f" + ({places[node]}), mask=inside, other=0" if is_loaded else "")
            else:
                text = _operation(node, [names[arg] for arg in node.args])
            if not node.args and node is not INDEX and not is_loaded:
                text = f"tl.broadcast_to({text}, ({BLOCK},))"  # the interpreter mistypes a scalar condition
            names[node] = next(self._names)
            lines.append(f"{names[node]} = {text}")
        return lines

    # bfloat16 goes by its bits, since Triton's interpreter rounds it otherwise than a GPU does.

    def _load(self, node: Expr, where_from: str) -> str:
        if self._access.dtypes[stream := self._loop.inputs.index(node)] == torch.bfloat16:
            return f"(tl.load(t{stream}.to({_WORDS}){where_from}).to(tl.int32) << 16).to(tl.float32, bitcast=True)"
        return f"tl.load(t{stream}{where_from}).to({_TYPES[node.dtype]})"

    def _stores(self, outputs: list[Expr], names: dict[Expr, str], rest: str) -> list[str]:
        lines = []
        for stream, node in enumerate(outputs, len(self._loop.inputs)):
            target, value, dtype = f"t{stream}", names[node], self._access.dtypes[stream]
            if dtype == torch.bfloat16:
                lines.append(f"{(bits := next(self._names))} = {value}.to(tl.int32, bitcast=True)")
                nearest = f"({bits} + 0x7FFF + (({bits} >> 16) & 1)) >> 16"
                target, value = (
                    f"{target}.to({_WORDS})",
                    f"tl.where({value} == {value}, {nearest}, 0x7FC0).to(tl.int16)",
                )
            elif dtype in (torch.float16, torch.uint8):
                value += f".to(tl.{str(dtype).removeprefix('torch.')})"
            lines.append(f"tl.store({target} + {rest.format(value)})")
        return lines


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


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
        (slot, half), address = node.value, f"tl.cast(fresh{node.value[0]}, tl.int64)"  # 0 unless it is a `GraphKey`
        fresh = f"tl.load({address}.to(tl.pointer_type(tl.int32)) + {half}, mask={address} != 0, other=0)"
        return f"tl.cast(key{slot}_{half}, tl.int32) ^ {fresh}"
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
