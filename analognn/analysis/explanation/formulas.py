"""Each backward step in words and symbols. `g` is the incoming gradient, and `y` the node's result."""

from __future__ import annotations

import inspect

from analognn.graph.introspect import BackwardNode, Operation, describe, is_builtin
from analognn.kernels import formula_text

_PRODUCT = "grad a = g @ bᵀ; grad b = aᵀ @ g"
_LINEAR = "grad x = g @ W; grad W = gᵀ @ x; grad b = Σ g"
_CONVOLUTION = "grad x = conv_transpose(g, W); grad W = correlate(x, g); grad b = Σ g"
_KNOWN = {
    "add": "g, for each operand",
    "sub": "g for the minuend, -g for the subtrahend",
    "mul": "g * the other operand",
    "div": "g / b for the dividend, -g * y / b for the divisor b",
    "neg": "-g",
    "exp": "g * y",
    "log": "g / x",
    "relu": "g * (x > 0)",
    "tanh": "g * (1 - y²)",
    "sigmoid": "g * y * (1 - y)",
    "softmax": "y * (g - Σ g * y)",
    "dropout": "g * kept / (1 - p) in training, else g",
    "sum": "g, for each element",
    "mean": "g / count, for each element",
    "linear": _LINEAR,
    **dict.fromkeys(("matmul", "mm", "bmm"), _PRODUCT),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _CONVOLUTION),
    **dict.fromkeys(("maxpool1d", "maxpool2d", "maxpool3d"), "g, at the largest element of each window"),
    **dict.fromkeys(("flatten", "view", "reshape", "identity"), "g, in the input's shape"),
}
_FIXED = {
    "output": ("from the loss", None),
    "stop": ("detached", "0"),
    "tap": ("passed on, and read by a route", "g"),
}


def rule_and_formula(back: BackwardNode) -> tuple[str, str | None]:
    """The formula is None where autograd or the user's code is all that there is to say."""
    step, effects = back.step, back.step.effects if back.link is None else back.link.effects
    if back.kind in _FIXED:
        return _FIXED[back.kind]
    if back.kind in ("effect", "route"):
        if effects is None:
            return "routed", "g"
        texts = formula_text(effects.chain)
        return f"passed through {', '.join(map(describe, effects.modules))}", texts and f"{texts[0]}, where x = g"
    if effects is not None:
        texts = formula_text(effects.chain)
        return f"derivative of {describe(effects.modules[0])}", texts and _times_gradient(texts[1])
    assert step.node is not None
    node = step.node
    if node.runner is not None:
        about = (inspect.getdoc(node.runner.rule) if node.runner.rule.__doc__ else None) or ""
        return f"custom rule {describe(node.runner.rule)}", about.partition("\n")[0] or None
    if isinstance(node.event, Operation):
        name, formula = node.event.label, _KNOWN.get(node.event.label)
    else:
        assert node.module is not None
        name = describe(node.module)
        formula = _KNOWN.get(type(node.module).__name__.lower()) if is_builtin(node.module) else None
        if (texts := formula_text(node.module)) is not None:
            formula = _times_gradient(texts[1])
    if node.layers:
        return f"derivative of {name} and of its chip's effects", formula and f"{formula}, between those effects"
    return f"derivative of {name}", formula


def _times_gradient(derivative: str) -> str:
    slope, separator, definitions = derivative.partition(", with ")
    return "g" if slope == "1" else f"g * ({slope}){separator}{definitions}"
