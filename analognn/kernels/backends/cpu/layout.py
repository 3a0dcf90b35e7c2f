"""The table that tells the driver how to reach each tensor. Every entry is an int64."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from analognn.kernels.ir.loop import Loop, broadcast_strides, memory_order, row_major_strides

BLOCK = 1024  # elements that a loop handles at a time, so that its buffers stay in the first cache
HASH_BLOCK = 1024  # 8-byte words that are hashed together, whose keys stay in the first cache
PATCH_ROWS, PATCH_COLUMNS = 4, 16  # of a product that is held in registers

# A table starts with these, and then the position of each stream's record.
SIZE, PARTS, STREAMS, RECORDS = range(4)
# A record starts with these, and then a size and a stride for each axis, fastest first. It has at least two axes.
MODE, WIDTH, TOTALS, TOTALS_START, RANK, AXES = range(6)
# The driver fills a buffer for the modes from GATHER to FROM_BFLOAT16, and empties one for those after them.
DIRECT, GATHER, COUNT, FROM_FLOAT16, FROM_BFLOAT16, SUM, TO_FLOAT16, TO_BFLOAT16 = range(8)
_HALF_MODES = {torch.float16: (FROM_FLOAT16, TO_FLOAT16), torch.bfloat16: (FROM_BFLOAT16, TO_BFLOAT16)}
# A launch starts with these, and then each tensor's address, the numbers and the keys.
TABLE, BODY, THREAD_NUMBER, THREAD_COUNT, SCRATCH, ADDRESSES = range(6)

MAX_OWN_THREADS = 256  # up to here, the word THREAD_COUNT is the count itself, and no address
_MAX_PARTS = 32


class StreamTable(NamedTuple):
    table: array[int]
    address: int
    size: int
    parts: int
    scratch: int  # float64 values needed for partial sums


def describe(loop: Loop, tensors: Sequence[Tensor]) -> StreamTable:
    lead = tensors[0]
    shape, order, size = lead.shape, memory_order(lead), lead.numel()
    streams = []
    for i, tensor in enumerate(tensors):
        axes = _merged(shape, broadcast_strides(tensor, shape), order)
        if tensor.dtype in _HALF_MODES and (i < len(loop.inputs) or tensor.numel() == size):
            streams.append((_HALF_MODES[tensor.dtype][i >= len(loop.inputs)], 2, 0, axes))
        elif i < len(loop.inputs) and loop.inputs[i] in loop.scalars:
            streams.append((DIRECT, 0, 0, axes))
        elif tensor.numel() == size and axes[0] == [size, 1]:
            streams.append((DIRECT, tensor.element_size(), 0, axes))
        elif tensor.dtype is not loop.dtype:
            raise ValueError("a mask is not dense")
        else:
            mode, totals = (GATHER, 0) if i < len(loop.inputs) else (SUM, tensor.numel())
            streams.append((mode, tensor.element_size(), totals, axes))
    if loop.keys:
        streams.append((COUNT, 4, 0, _merged(shape, row_major_strides(shape), order)))

    # Each part has its own sums. The parts depend on the shapes alone, so the thread count cannot change a result.
    summed = sum(stream[2] for stream in streams)
    parts = math.ceil(size / BLOCK)
    if summed:
        parts = min(_MAX_PARTS, parts // 4, size // (16 * summed))
        parts = 1 << max(parts.bit_length() - 1, 0)

    table = array("q", [size, parts, len(streams), *[0] * len(streams)])
    start = 0
    for i, (mode, width, totals, axes) in enumerate(streams):
        table[RECORDS + i] = len(table)
        table.extend([mode, width, totals, start, len(axes), *(entry for axis in axes for entry in axis)])
        start += totals * parts
    return StreamTable(table, table.buffer_info()[0], size, parts, start)


def _merged(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> list[list[int]]:
    axes: list[list[int]] = []
    for axis in order:
        if axes and strides[axis] == axes[-1][0] * axes[-1][1]:
            axes[-1][0] *= shape[axis]
        else:
            axes.append([shape[axis], strides[axis]])
    return axes + [[1, 1]] * (2 - len(axes))
