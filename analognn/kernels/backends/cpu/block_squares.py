"""The Numba code for a matrix product whose partial sums are squared. `launch.block_squares` packs its arguments."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import int64
from numba.core import cgutils, types
from numba.extending import intrinsic

from analognn.kernels.backends.cpu.driver import share
from analognn.kernels.backends.cpu.intrinsics import pointer
from analognn.kernels.backends.cpu.layout import PATCH_COLUMNS, PATCH_ROWS

_THREAD_NUMBER, _THREAD_COUNT, _TOTAL, _LEFT, _RIGHT, _BATCH, _ROWS, _INNER, _COLUMNS, _SIZE = range(10)
_WORD, _FLOAT = ir.IntType(64), ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, PATCH_COLUMNS)
_ROWS_AT_ONCE = 32 * PATCH_ROWS  # whose totals stay in the first cache


@intrinsic
def _add_patch(typing: Any, total: Any, left: Any, right: Any, count: Any, left_step: Any, step: Any) -> Any:
    """Add the squares of a small product of `count` terms, which stays in registers. All else is in bytes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total, left, right, count, left_step, step = args
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{PATCH_COLUMNS}f32")
        first_lane = ir.Constant(ir.VectorType(ir.IntType(32), PATCH_COLUMNS), None)

        def at(start: Any, index: Any, stride: Any, of: Any) -> Any:
            return builder.inttoptr(builder.add(start, builder.mul(index, stride)), of.as_pointer())

        sums = [cgutils.alloca_once_value(builder, ir.Constant(_VECTOR, None)) for _ in range(PATCH_ROWS)]
        with cgutils.for_range(builder, count) as term:
            vector = builder.load(at(right, term.index, step, _VECTOR), align=4)
            column = builder.add(left, builder.mul(term.index, _WORD(4)))
            for row, place in enumerate(sums):
                factor = builder.load(at(column, _WORD(row), left_step, _FLOAT))
                factor = builder.insert_element(ir.Constant(_VECTOR, None), factor, _WORD(0))
                factor = builder.shuffle_vector(factor, factor, first_lane)
                builder.store(builder.call(multiply_add, [factor, vector, builder.load(place)]), place)
        for row, place in enumerate(sums):
            target, value = at(total, _WORD(row), step, _VECTOR), builder.load(place)
            builder.store(builder.call(multiply_add, [value, value, builder.load(target, align=4)]), target, align=4)
        return context.get_dummy_value()

    return types.none(*[int64] * 6), emit


def block_squares(arguments: int) -> None:
    given = pointer(arguments, int64)
    rows, inner, columns, size = given[_ROWS], given[_INNER], given[_COLUMNS], given[_SIZE]
    strips = columns // PATCH_COLUMNS
    first, last = share(given[_BATCH] * strips, given[_THREAD_NUMBER], given[_THREAD_COUNT])
    for piece in range(first, last):
        item, column = piece // strips, piece % strips * PATCH_COLUMNS
        total = given[_TOTAL] + 4 * (item * rows * columns + column)
        right = given[_RIGHT] + 4 * (item * inner * columns + column)
        for top in range(0, rows, _ROWS_AT_ONCE):
            for block in range((inner + size - 1) // size):
                start = block * size
                for row in range(top, min(top + _ROWS_AT_ONCE, rows), PATCH_ROWS):
                    left, count = given[_LEFT] + 4 * (row * inner + start), min(size, inner - start)
                    _add_patch(
                        total + 4 * row * columns, left, right + 4 * start * columns, count, 4 * inner, 4 * columns
                    )
