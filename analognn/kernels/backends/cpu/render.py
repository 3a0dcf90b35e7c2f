"""Write a loop as Python for Numba: straight-line code over one block of contiguous values."""

from __future__ import annotations

from analognn.kernels.backends.cpu.layout import ADDRESSES, BLOCK
from analognn.kernels.ir.expr import BOOL, DOUBLE, FLOAT, INT, Expr
from analognn.kernels.ir.loop import INDEX, OPERATORS, Loop

TYPES = {BOOL: "boolean", INT: "int32", FLOAT: "float32", DOUBLE: "float64"}
# Noise is one long chain of dependent steps, on which a processor mostly waits. Cut into passes of about this many
# operations, which hand values on in buffers, it can work on several vectors at once.
_PASS = 14
_MAX_PASSES = 12  # each costs compile time
_MAX_CARRIED = 4


def body_source(loop: Loop) -> str:
    nodes, outputs = loop.lowered()
    tensors = [*loop.inputs, *outputs]
    names = {node: f"v{i}" for i, node in enumerate(nodes)}
    streams = {node: i for i, node in enumerate(loop.inputs)} | {INDEX: len(tensors)}
    lines = ["addresses, words = pointer(streams, int64), pointer(arguments, int64)"]
    for i, node in enumerate(tensors):
        lines.append(f"t{i} = pointer(addresses[{i}], {'uint8' if node.dtype == INT else TYPES[node.dtype]})")
    if loop.keys:
        lines.append(f"t{len(tensors)} = pointer(addresses[{len(tensors)}], int32)")

    stored: dict[Expr, str] = {}  # the buffer from which a pass can load a node
    varying: dict[Expr, None] = {}
    for node in nodes:
        if node in streams and node not in loop.scalars:
            stored[node] = f"t{streams[node]}"
        elif any(arg in stored or arg in varying for arg in node.args):
            varying[node] = None
        elif node in streams:
            lines.append(f"{names[node]} = t{streams[node]}[0]")
        else:
            lines.append(f"{names[node]} = {_expression(node, names, ADDRESSES + len(tensors), loop.numbers)}")

    passes = _passes(list(varying))
    for number, part in enumerate(passes):
        later = {arg for other in passes[number + 1 :] for node in other for arg in node.args}
        writes = [(f"t{len(loop.inputs) + i}", node) for i, node in enumerate(outputs) if node in part]
        if number == 0:
            writes += [(f"t{len(loop.inputs) + i}", node) for i, node in enumerate(outputs) if node not in varying]
        reads = dict.fromkeys([*(arg for node in part for arg in node.args), *(node for _, node in writes)])
        inside = [f"{names[node]} = {TYPES[node.dtype]}({stored[node]}[i])" for node in reads if node in stored]
        inside += [f"{names[node]} = {_expression(node, names, 0, 0)}" for node in part]
        for node in filter(later.__contains__, part):
            stored[node] = f"b{names[node]}"
            kind = INT if node.dtype == BOOL else node.dtype
            lines.append(f"{stored[node]} = stack_buffer({BLOCK + 80}, {TYPES[kind]})")
            writes.append((stored[node], node))
        inside += [f"{target}[i] = {names[node]}" for target, node in writes]
        lines += ["for i in range(count):", *(f"    {line}" for line in inside)]
    return "def body(count, streams, arguments):\n" + "".join(f"    {line}\n" for line in lines)


def _passes(nodes: list[Expr]) -> list[list[Expr]]:
    """Cut the operations where the fewest values have to be carried across."""
    position = {node: i for i, node in enumerate(nodes)}
    last_use = {arg: i for i, node in enumerate(nodes) for arg in node.args if arg in position}
    length = max(_PASS, len(nodes) // _MAX_PASSES)
    passes, start = [], 0
    for target in range(length, len(nodes) - length // 2, length):
        cuts = range(max(start + 1, target - length // 3), target + length // 3)
        carried = {cut: sum(start <= position[node] < cut <= last for node, last in last_use.items()) for cut in cuts}
        cut = min(cuts, key=lambda cut: (carried[cut], abs(cut - target)))
        if carried[cut] <= _MAX_CARRIED:
            passes.append(nodes[start:cut])
            start = cut
    return [*passes, nodes[start:]]


def _expression(node: Expr, names: dict[Expr, str], first_number: int, numbers: int) -> str:
    args = [names[arg] for arg in node.args]
    if node.op == "const":
        text = repr(node.value)
    elif node.op == "number":
        text = f"bitcast(words[{first_number + node.value}], float64)"
    elif node.op == "key":
        text = f"words[{first_number + numbers + node.value[0]}] >> {32 * node.value[1]}"
    elif node.op in OPERATORS:
        text = f" {OPERATORS[node.op]} ".join(args)
    elif node.op in ("cast", "neg", "not"):
        text = {"cast": "", "neg": "-", "not": "~"}[node.op] + args[0]
    elif node.op == "bitcast":
        text = f"bitcast({args[0]}, {TYPES[node.dtype]})"
    else:
        text = f"{'where' if node.op == 'where' else node.op + '_'}({', '.join(args)})"
    converts = node.dtype == INT or node.op in ("const", "number", "cast")  # Numba widens every integer result
    return f"{TYPES[node.dtype]}({text})" if converts else text
