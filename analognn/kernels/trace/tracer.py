"""Run a formula on stand-in tensors, and keep the expression graph of what it did.

Every Python number that meets a tensor becomes an argument of the kernel. So a changed setting needs a new trace,
which takes microseconds, but gives the same graph and so the same kernel.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from analognn.kernels.context import local
from analognn.kernels.guards import Guard, Source, all_hold
from analognn.kernels.ir.expr import BOOL, DOUBLE, FLOAT, INT, Expr, leaf, where
from analognn.kernels.trace import torch_ops
from analognn.kernels.trace.dependencies import Dependencies, Untraceable


class TensorOperand(NamedTuple):
    """Stands for a tensor among a call's operands."""

    is_mask: bool


class TracedFormula(NamedTuple):
    """One effect's formula. Tensor slot 0 is x; slot i + 1 is `tensors[i]`: a setting or an operand's name."""

    output: Expr | None
    numbers: tuple[float, ...] = ()
    tensors: tuple[Source | str, ...] = ()
    draws: int = 0
    guards: tuple[Guard, ...] = ()
    obstacle: str = ""  # why there is no output


def trace(effect: nn.Module, dtype: torch.dtype, device: torch.device, operands: dict[str, Any]) -> TracedFormula:
    for _ in range(2):  # the first run may fill a cached property
        try:
            dependencies = Dependencies(effect)
        except Untraceable as error:
            return TracedFormula(None, obstacle=str(error))
        result = _FormulaTracer(dependencies, dtype, device).run(effect, operands)
        if all_hold(result.guards):
            return result
    return TracedFormula(None, obstacle="changes its own settings")


class _FormulaTracer(TorchFunctionMode):
    """Sees every torch call of the formula, and is its `noise` too."""

    def __init__(self, dependencies: Dependencies, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self._dependencies, self._dtype, self._device = dependencies, dtype, device
        self._nodes: dict[int, tuple[Tensor, Expr]] = {}  # holds each tensor, so that its id is not reused
        self._shared: set[int] = set()  # tensors whose memory something else can see
        self._numbers: list[float] = []
        self._tensors: list[Source | str] = []
        self._draws = 0
        self._obstacle = ""
        self._grad_enabled = True

    def run(self, effect: Any, operands: dict[str, Any]) -> TracedFormula:
        guards = tuple(self._dependencies.guards)
        was_tracing, local.tracing = local.tracing, True
        try:
            with torch.enable_grad():
                given = {name: self._operand(name, value) for name, value in operands.items()}
                x = self._stand_in(leaf("tensor", self._dtype, 0))
                with self:
                    result = effect.formula(x, self, **given)
                output = self._node(result).to(self._dtype)
        except Exception as error:  # if the formula itself is at fault, running it unfused raises that again
            self._obstacle = self._obstacle or _explain(error)
        finally:
            local.tracing = was_tracing
        if self._obstacle:
            return TracedFormula(None, guards=guards, obstacle=self._obstacle)
        return TracedFormula(output, tuple(self._numbers), tuple(self._tensors), self._draws, guards)

    def normal(self) -> Tensor:
        return self._draw("normal")

    def uniform(self) -> Tensor:
        return self._draw("uniform")

    def _draw(self, kind: str) -> Tensor:
        self._draws += 1
        return self._stand_in(leaf("noise", self._dtype, (kind, self._draws - 1)))

    def _operand(self, name: str, value: Any) -> Any:
        if not isinstance(value, TensorOperand):
            return value
        tensor = self._stand_in(self._input(name, value.is_mask))
        self._shared.add(id(tensor))
        return tensor

    def _input(self, source: Source | str, is_mask: bool) -> Expr:
        self._tensors.append(source)
        node = leaf("tensor", self._dtype, len(self._tensors))
        return node.to(BOOL) if is_mask else node

    def _stand_in(self, node: Expr) -> Tensor:
        tensor = Tensor()  # this constructor is no torch function, so the tracer does not see it
        self._nodes[id(tensor)] = tensor, node
        return tensor

    def _node(self, tensor: Any) -> Expr:
        if not isinstance(tensor, Tensor):
            raise Untraceable(f"has a {type(tensor).__name__} where a tensor belongs")
        if id(tensor) not in self._nodes:
            if id(tensor) not in self._dependencies.tensors:
                raise Untraceable("uses a tensor that is neither a setting nor an operand")
            self._nodes[id(tensor)] = tensor, self._input(self._dependencies.tensors[id(tensor)], tensor.dtype == BOOL)
            self._shared.add(id(tensor))
        return self._nodes[id(tensor)][1]

    def _number(self, value: Any, dtype: torch.dtype) -> Expr:
        if dtype == BOOL:
            return leaf("const", BOOL, int(bool(value)))
        if dtype == INT and not -(2**31) <= value < 2**31:
            raise Untraceable(f"combines int32 with {value}")
        self._numbers.append(float(value))
        return leaf("number", dtype, len(self._numbers) - 1)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "_set_grad_enabled":
            self._grad_enabled = args[0]
            return func(*args, **(kwargs or {}))
        if name == "__get__":
            name = func.__self__.__name__ if hasattr(func.__self__, "__name__") else "a property"
        try:
            return self._call(name, list(args), dict(kwargs or {}))
        except (Untraceable, TypeError, KeyError, IndexError) as error:
            # Noted here, since the formula might catch it.
            reason = str(error) if isinstance(error, Untraceable) else f"calls {name} with arguments that do not fuse"
            self._obstacle = self._obstacle or reason
            raise Untraceable(reason) from None

    def _call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if name in ("__bool__", "__float__", "__int__", "__index__", "item"):
            raise Untraceable("reads the value of a tensor in Python")
        if torch.is_grad_enabled() != self._grad_enabled:
            raise Untraceable("uses an autograd.Function")  # whose backward the trace would miss
        if "input" in kwargs and not args:
            args = [kwargs.pop("input")]
        if name == "dtype":
            return self._node(args[0]).dtype
        if name == "device":
            return self._device
        op = name[2:-2] if name.startswith("__") else name
        op = torch_ops.ALIASES.get(op, op)
        in_place = kwargs.pop("inplace", False) or op.endswith("_")
        op = torch_ops.ALIASES.get(op.removesuffix("_"), op.removesuffix("_"))
        node = self._apply(name, op, args, kwargs)
        if not torch.is_grad_enabled():
            node = node.apply("detach")
        if in_place:
            if id(args[0]) in self._shared or not torch.is_grad_enabled() or op in _VIEWS:
                raise Untraceable(f"writes to a shared tensor with {name}")
            self._nodes[id(args[0])] = args[0], node.to(self._node(args[0]).dtype)
            return args[0]
        result = self._stand_in(node)
        if op in _VIEWS:
            self._shared |= {id(args[0]), id(result)}
        return result

    def _apply(self, name: str, op: str, args: list[Any], kwargs: dict[str, Any]) -> Expr:
        if op in _SPECIAL:
            if op == "where" and name == "where" and self._node(args[0]).dtype != BOOL:  # x.where(condition, other)
                args[:2] = args[1::-1]
            return _SPECIAL[op](self, *args, **kwargs)
        if name in ("max", "min") and not (len(args) == 2 and isinstance(args[1], Tensor)):
            raise Untraceable(f"reduces with {name}; do that in operands()")
        if op == "pow" and len(args) == 2 and self._is_literal(args[1]) and args[1] in torch_ops.LITERAL_POWERS:
            return torch_ops.LITERAL_POWERS[args[1]](*self._common([args[0]], real=True))
        values = [*args, *kwargs.values()]
        if op in torch_ops.BITWISE:
            dtypes = {self._node(value).dtype for value in values if isinstance(value, Tensor)}
            if (
                not op.startswith("logical")
                and dtypes != {INT}
                and (dtypes != {BOOL} or len(values) != sum(isinstance(value, Tensor | bool) for value in values))
            ):
                raise TypeError
            operation, nodes = torch_ops.BITWISE[op], self._common(values, keep_masks=True)
        elif op in torch_ops.NUMERIC or op in torch_ops.REAL:
            masks = all(isinstance(value, Tensor) and self._node(value).dtype == BOOL for value in values)
            if masks and op in ("add", "mul"):
                op = "or" if op == "add" else "and"
                return torch_ops.BITWISE[op](*map(self._node, values))
            operation = torch_ops.NUMERIC.get(op) or torch_ops.REAL[op]
            nodes = self._common(values, real=op in torch_ops.REAL)
        else:
            raise Untraceable(f"uses {name}, which does not fuse")
        return operation(*nodes[: len(args)], **dict(zip(kwargs, nodes[len(args) :], strict=True)))

    def _is_literal(self, value: Any) -> bool:
        return isinstance(value, int | float) and (type(value), value) in self._dependencies.literals

    def _common(self, values: list[Any], *, real: bool = False, keep_masks: bool = False) -> list[Any]:
        """Tensors and numbers as nodes of one dtype. Options such as strings stay as they are."""
        dtypes = {self._node(value).dtype for value in values if isinstance(value, Tensor)}
        plain = [value for value in values if not isinstance(value, Tensor | str | None)]
        if not all(isinstance(value, numbers.Real) for value in plain):
            raise TypeError
        whole = not real and all(isinstance(value, numbers.Integral) for value in plain)
        if DOUBLE in dtypes or FLOAT in dtypes:
            dtype = DOUBLE if DOUBLE in dtypes else FLOAT
        elif INT in dtypes and whole:
            dtype = INT
        elif keep_masks and dtypes <= {BOOL} and all(isinstance(value, bool) for value in plain):
            dtype = BOOL
        else:
            dtype = self._dtype if whole else FLOAT  # torch's int64 is held as a float; its default float is float32
        convert = functools.partial(self._as_node, dtype=dtype)
        return [value if isinstance(value, str | None) else convert(value) for value in values]

    def _as_node(self, value: Any, dtype: torch.dtype) -> Expr:
        return self._node(value).to(dtype) if isinstance(value, Tensor) else self._number(value, dtype)

    def _where(self, condition: Tensor, input: Any, other: Any) -> Expr:
        if self._node(condition).dtype != BOOL:
            raise TypeError
        return where(self._node(condition), *self._common([input, other], keep_masks=True))

    def _masked_fill(self, x: Tensor, mask: Tensor, value: Any) -> Expr:
        return self._where(mask, value, x).to(self._node(x).dtype)

    def _full_like(self, x: Tensor, fill_value: Any, *, dtype: torch.dtype | None = None) -> Expr:
        if not isinstance(fill_value, numbers.Real):
            raise TypeError
        return self._number(fill_value, _supported(dtype or self._node(x).dtype))

    def _to(self, x: Tensor, dtype: Any) -> Expr:
        node = self._node(x)
        dtype = _supported(self._node(dtype).dtype if isinstance(dtype, Tensor) else dtype)
        if dtype == INT and node.dtype.is_floating_point:
            raise Untraceable("casts a float to an integer")
        return node.to(dtype)

    def _view(self, x: Tensor, *dtype: Any) -> Expr:
        node = self._node(x)
        if len(dtype) != 1 or {node.dtype, dtype[0]} != {INT, FLOAT}:
            raise Untraceable("changes a shape with view; do that in operands()")
        return node.view(dtype[0])

    def _shift(self, x: Tensor, bits: Any, op: str) -> Expr:
        if self._node(x).dtype != INT or not isinstance(bits, int) or not 0 <= bits < 32:
            raise TypeError
        return self._node(x).apply(op, self._number(bits, INT))


def _supported(dtype: Any) -> torch.dtype:
    if dtype not in (BOOL, INT, FLOAT, DOUBLE):
        raise Untraceable(f"converts to {dtype}")
    return dtype


def _explain(error: Exception) -> str:
    return str(error) if isinstance(error, Untraceable) else f"raised {type(error).__name__} on a stand-in: {error}"


_VIEWS = ("detach", "data", "view", "to", "type_as", "float", "double", "int", "bool", "contiguous", "positive")
_SPECIAL: dict[str, Callable[..., Expr]] = {
    "where": _FormulaTracer._where,
    "masked_fill": _FormulaTracer._masked_fill,
    "full_like": _FormulaTracer._full_like,
    "zeros_like": lambda tracer, x, **options: tracer._full_like(x, 0, **options),
    "ones_like": lambda tracer, x, **options: tracer._full_like(x, 1, **options),
    "to": _FormulaTracer._to,
    "type_as": _FormulaTracer._to,
    "float": lambda tracer, x: tracer._to(x, FLOAT),
    "double": lambda tracer, x: tracer._to(x, DOUBLE),
    "int": lambda tracer, x: tracer._to(x, INT),
    "bool": lambda tracer, x: tracer._to(x, BOOL),
    "view": _FormulaTracer._view,
    "lshift": lambda tracer, x, bits: tracer._shift(x, bits, "shl"),
    "rshift": lambda tracer, x, bits: tracer._shift(x, bits, "shr"),
    "detach": lambda tracer, x: tracer._node(x).apply("detach"),
    "data": lambda tracer, x: tracer._node(x).apply("detach"),
    "clone": _FormulaTracer._node,
    "contiguous": _FormulaTracer._node,
}
