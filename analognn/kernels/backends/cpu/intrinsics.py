"""Single machine operations for Numba code. Numba's own would branch, or need its run-time library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import boolean, float32, float64, int32, int64, uint8
from numba.core import cgutils, types
from numba.extending import intrinsic

__all__ = ["boolean", "float32", "float64", "int32", "int64", "uint8"]

helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
_WORD = ir.IntType(64)
_LLVM = {"abs": "fabs", "round": "rint"} | {op: op for op in ("floor", "ceil", "trunc", "sqrt", "copysign")}
LIBRARY = ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "sin", "cos", "pow")  # float64 only


@intrinsic
def where(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    return a(condition, a, a), lambda context, builder, signature, args: builder.select(*args)


@intrinsic
def bitcast(typing: Any, x: Any, to: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(to.instance_type))

    return to.instance_type(x, to), emit


@intrinsic
def pointer(typing: Any, address: Any, to: Any) -> Any:
    result = types.CPointer(to.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(int64, to), emit


@intrinsic(prefer_literal=True)
def stack_buffer(typing: Any, size: Any, of: Any) -> Any:
    """Room for `size` values, which lives as long as the calling function."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            memory = builder.alloca(context.get_data_type(of.instance_type), size=size.literal_value)
        memory.align = 64
        return memory

    return types.CPointer(of.instance_type)(size, of), emit


@intrinsic
def address_of(typing: Any, buffer: Any) -> Any:
    return int64(buffer), lambda context, builder, signature, args: builder.ptrtoint(args[0], _WORD)


@intrinsic
def call_body(typing: Any, address: Any, count: Any, streams: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [_WORD] * 3).as_pointer()), args[1:])
        return context.get_dummy_value()

    return types.none(int64, int64, int64, int64), emit


@intrinsic
def call_for_int(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.IntType(32), []).as_pointer()), [])

    return int32(int64), emit


@intrinsic
def divide(typing: Any, a: Any, b: Any) -> Any:
    """Quotient and remainder of positive integers, with no checks."""
    result = types.UniTuple(int64, 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_tuple(builder, result, [builder.udiv(*args), builder.urem(*args)])

    return result(int64, int64), emit


@intrinsic
def accumulate(typing: Any, total: Any, x: Any) -> Any:
    """A sum whose order the compiler may choose, so that it vectorises."""
    return float64(float64, float64), lambda context, builder, signature, args: builder.fadd(*args, flags=["reassoc"])


def _function(name: str, arity: int) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        symbol = f"llvm.{_LLVM[name]}.{kind.intrinsic_name}" if name in _LLVM else name
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * arity), symbol)
        return builder.call(function, args)

    if arity == 1:
        return intrinsic(lambda typing, x: (x(x), emit))
    return intrinsic(lambda typing, x, y: (x(x, x), emit))


FUNCTIONS = {f"{name}_": _function(name, 2 if name in ("copysign", "pow") else 1) for name in (*_LLVM, *LIBRARY)}
