"""The Numba code that takes a flat loop across tensors of any shape, a block at a time.

Tensors that lie in the loop's order are used in place. Others are gathered into a small buffer, and the gradient of
a broadcast operand is summed out of one. Half types are converted on their way into and out of such a buffer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import float32, float64, int32, int64, uint8, uint16

from analognn.kernels.backends.cpu.half_types import from_bfloat16, from_float16, to_bfloat16, to_float16
from analognn.kernels.backends.cpu.intrinsics import (
    accumulate,
    address_of,
    call_body,
    call_for_int,
    divide,
    helper,
    pointer,
    stack_buffer,
)
from analognn.kernels.backends.cpu.layout import (
    ADDRESSES,
    AXES,
    BLOCK,
    BODY,
    COUNT,
    DIRECT,
    FROM_BFLOAT16,
    FROM_FLOAT16,
    GATHER,
    MAX_OWN_THREADS,
    MODE,
    PARTS,
    RANK,
    RECORDS,
    SCRATCH,
    SIZE,
    STREAMS,
    SUM,
    TABLE,
    THREAD_COUNT,
    THREAD_NUMBER,
    TO_FLOAT16,
    TOTALS,
    TOTALS_START,
    WIDTH,
)
from analognn.kernels.ir.loop import MAX_TENSORS

_MAX_STREAMS = MAX_TENSORS + 1  # and the index for noise


@helper
def share(count: int, thread_number: int, thread_count: int) -> tuple[int, int]:
    """This thread's range of `count` things. All of them if the other two are 0.

    Those are the thread's number and the count of threads, or the addresses of OpenMP's functions that give them.
    """
    if thread_count == 0:
        return 0, count
    thread, threads = thread_number, thread_count
    if thread_count > MAX_OWN_THREADS:
        thread, threads = call_for_int(thread_number), call_for_int(thread_count)
    return divide(count * thread, threads)[0], divide(count * (thread + 1), threads)[0]


@helper
def convert(mode: int, buffer: int, address: int, step: int, count: int) -> None:
    values, words = pointer(buffer, float32), pointer(address, uint16)
    if mode == FROM_FLOAT16:
        for i in range(count):
            values[i] = from_float16(words[i * step])
    elif mode == FROM_BFLOAT16:
        for i in range(count):
            values[i] = from_bfloat16(words[i * step])
    elif mode == TO_FLOAT16:  # an output lies in the loop's order
        for i in range(count):
            words[i] = to_float16(values[i])
    else:
        for i in range(count):
            words[i] = to_bfloat16(values[i])


def make_driver(real: Any) -> Callable[[int], None]:
    """The driver for one floating-point type.

    Launched on several threads, each does its share, and a second launch with
    THREAD_COUNT at -1 adds up the partial sums. With 0 there, one launch does everything.
    """
    width = real.bitwidth // 8
    spacing = BLOCK * width + 320  # not a multiple of 4096, which would make the buffers fight for cache sets
    buffer_bytes = spacing * _MAX_STREAMS

    def walk(record: Any, start: int, count: int, buffer: int, address: int) -> None:
        mode, length, step = record[MODE], record[AXES], record[AXES + 1]
        rows, row_step = record[AXES + 2], record[AXES + 3]
        row, column = divide(start, length)
        plane, row = divide(row, rows)
        while count > 0:
            offset, rest = row * row_step, plane
            for axis in range(2, record[RANK]):
                rest, position = divide(rest, record[AXES + 2 * axis])
                offset += position * record[AXES + 2 * axis + 1]
            while count > 0 and row < rows:
                run = length - column if length - column < count else count
                first = offset + column * step
                values = pointer(buffer, real)
                if mode == COUNT:
                    indices = pointer(buffer, int32)
                    for i in range(run):
                        indices[i] = int32(first + i * step)
                    buffer += run * 4
                elif mode == GATHER:
                    source = pointer(address + first * width, real)
                    if step == 0:
                        value = source[0]
                        for i in range(run):
                            values[i] = value
                    else:
                        for i in range(run):  # the compiler adds a version for a step of 1
                            values[i] = source[i * step]
                    buffer += run * width
                elif mode != SUM:
                    convert(mode, buffer, address + first * 2, step, run)
                    buffer += run * 4
                else:
                    totals = pointer(address + first * 8, float64)
                    if step == 0:
                        total = 0.0
                        for i in range(run):
                            total = accumulate(total, values[i])
                        totals[0] += total
                    else:
                        for i in range(run):
                            totals[i * step] += values[i]
                    buffer += run * width
                count -= run
                column = 0
                row += 1
                offset += row_step
            row = 0
            plane += 1

    visit = helper(walk)

    def driver(arguments: int) -> None:
        launch = pointer(arguments, int64)
        table = pointer(launch[TABLE], int64)
        size, parts, streams = table[SIZE], table[PARTS], table[STREAMS]
        buffers, addresses = address_of(stack_buffer(buffer_bytes, uint8)), stack_buffer(_MAX_STREAMS, int64)
        blocks = divide(size + BLOCK - 1, BLOCK)[0]
        first, last = 0, 0
        if launch[THREAD_COUNT] >= 0:
            first, last = share(parts, launch[THREAD_NUMBER], launch[THREAD_COUNT])

        for part in range(first, last):
            begin = divide(blocks * part, parts)[0]
            for block in range(begin, divide(blocks * (part + 1), parts)[0]):
                start = block * BLOCK
                count = size - start if size - start < BLOCK else BLOCK
                for s in range(streams):
                    record = pointer(launch[TABLE] + 8 * table[RECORDS + s], int64)
                    addresses[s] = buffers + s * spacing
                    if record[MODE] == DIRECT:
                        addresses[s] = launch[ADDRESSES + s] + start * record[WIDTH]
                    elif record[MODE] < SUM:
                        visit(record, start, count, addresses[s], launch[ADDRESSES + s])
                call_body(launch[BODY], count, address_of(addresses), arguments)
                for s in range(streams):
                    record = pointer(launch[TABLE] + 8 * table[RECORDS + s], int64)
                    if record[MODE] == SUM:
                        own = launch[SCRATCH] + 8 * (record[TOTALS_START] + part * record[TOTALS])
                        if block == begin:
                            for i in range(record[TOTALS]):
                                pointer(own, float64)[i] = 0.0
                        visit(record, start, count, addresses[s], own)
                    elif record[MODE] > SUM:
                        visit(record, start, count, addresses[s], launch[ADDRESSES + s])

        if launch[THREAD_COUNT] <= 0:
            for s in range(streams):
                record = pointer(launch[TABLE] + 8 * table[RECORDS + s], int64)
                partial, length = pointer(launch[SCRATCH] + 8 * record[TOTALS_START], float64), record[TOTALS]
                for i in range(length):
                    total = 0.0
                    for part in range(parts):
                        total += partial[part * length + i]
                    pointer(launch[ADDRESSES + s], real)[i] = total

    return driver
