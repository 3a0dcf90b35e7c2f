"""What the recorder has to know about torch's operations, by their plain names."""

from __future__ import annotations

import functools
import re
from typing import Any

from torch import Tensor

SIZES = {"size", "shape", "numel", "nelement", "len", "stride", "nbytes", "is_same_size"}
_METADATA = SIZES | {
    *("dim", "ndim", "ndimension", "dtype", "device", "layout", "requires_grad", "element_size", "itemsize", "names"),
    *("get_device", "storage_offset", "hash", "result_type", "grad_fn", "has_names", "_version", "retains_grad"),
    *("_is_functional_tensor", "_is_view", "_is_zerotensor"),
}
# Branches read these. The answer can be checked before each run, if it follows from the inputs alone.
_ANSWERS = {"bool", "int", "index", "item", "equal", "allclose", "is_nonzero", "contains"}
_SIDE_EFFECTS = {"data", "data=", "grad", "grad=", "requires_grad=", "retain_grad", "register_hook", "backward"}
_SELECTS = re.compile(r"nonzero|argwhere|unique|masked_select|bincount|repeat_interleave|one_hot|_pa.*_sequence|_split")
_IN_PLACE = re.compile(r".*[^_]_|__(set|setitem|i(add|sub|mul|div|truediv|floordiv|pow|mod|and|or|xor))__")
_RANDOM = re.compile(
    "rand|normal|bernoulli|multinomial|dropout|uniform|poisson|exponential|gumbel|geometric|cauchy|gamma|dirichlet"
    "|binomial|rrelu|empty"
)

# A weight may meet data in these without being a matrix that a chip would hold.
NOT_PRODUCTS = {
    *("embedding", "embedding_bag", "add", "sub", "cat", "concat", "stack", "getitem", "setitem", "index_select"),
    *("gather", "layer_norm", "group_norm", "rms_norm", "where", "masked_fill", "scaled_dot_product_attention"),
    *("to", "type_as", "expand_as", "view_as", "reshape_as"),
}
# These sum over an axis of both operands, so that even a vector of weights makes them a product.
CONTRACTIONS = {"matmul", "mm", "mv", "bmm", "dot", "vdot", "inner", "tensordot", "vecdot"}
PRODUCTS = CONTRACTIONS | {"addmm", "addmv", "baddbmm", "einsum"}
EXPORTS = {"numpy", "array", "tolist"}
# Their result never shares memory with an argument, so its only consumer may write to it.
FRESH = {"add", "sub", "mul", "div", "linear", "matmul", "cat", "stack", "clone", "conv1d", "conv2d", "conv3d"}


def reads_metadata(func: Any, name: str, args: Any, kwargs: Any) -> bool:
    if name == "type":
        return len(args) == 1 and not kwargs
    if func is Tensor.requires_grad_:
        return False
    return name in _METADATA or (name.startswith("is_") and name not in _ANSWERS)


def writes_first(func: Any, kwargs: Any) -> bool:
    """Whether an operation changes its first tensor."""
    return _is_spelled_in_place(getattr(func, "__name__", "")) or bool(kwargs.get("inplace"))


@functools.cache
def _is_spelled_in_place(spelling: str) -> bool:
    return _IN_PLACE.fullmatch(spelling) is not None


def gives_no_tensor(name: str) -> bool:
    return name in _ANSWERS or name in EXPORTS or name in _SIDE_EFFECTS - {"data"} or name in ("repr", "format")


def is_random(name: str) -> bool:
    return _RANDOM.search(name) is not None


def shape_depends_on_values(name: str, tensors: list[Tensor], args: Any) -> bool:
    if _SELECTS.search(name) or (name == "where" and len(args) == 1):
        return True
    if name in ("arange", "linspace"):
        return bool(tensors)
    # A mask as an index, or a tensor where a size belongs.
    sizes = (tensor for tensor in tensors if not tensor.is_floating_point() and tensor.dim() == 0)
    masks = (tensor for tensor in tensors[1:] if name == "getitem" and tensor.element_size() == 1)
    return any(True for _ in (*sizes, *masks))


def why_not_replayable(func: Any, name: str, result: Any, gives_tensors: bool) -> str | None:
    spelling = getattr(func, "__name__", name)
    if name in _SIDE_EFFECTS or spelling in ("requires_grad_", "detach_"):
        return f"uses .{name.rstrip('=')}"
    if gives_tensors or (name in _ANSWERS and isinstance(result, int)):
        return None
    if name in ("numpy", "array"):
        return "passes a tensor through NumPy"
    return f"takes values out of a tensor, with {name}()"
