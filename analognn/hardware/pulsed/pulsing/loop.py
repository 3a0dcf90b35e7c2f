"""The Numba code that sends a step's pulses one after another. `fast.py` packs its arguments.

Within one slot of a train, no device gets two pulses. So they are queued, and their formula runs on whole vectors.
"""

from __future__ import annotations

from typing import Any

import numba
from numba import float32, float64, int32, int64
from numba.extending import intrinsic

from analognn.hardware.pulsed.devices import DOWN, HIGH, LOW, REFERENCE, UP
from analognn.hardware.pulsed.pulsing import trains
from analognn.hardware.pulsed.pulsing.fast import ADDRESS, ARGUMENTS, DRAWS, FIRST_KEY, INPUTS
from analognn.hardware.pulsed.pulsing.trains import CHOP, OUTPUTS, PULSE, READ, ROWS, STREAMS, WRITE
from analognn.kernels.backends.cpu.compiler import object_code
from analognn.kernels.backends.cpu.intrinsics import (
    address_of,
    bitcast,
    call_body,
    helper,
    pointer,
    stack_buffer,
    where,
)
from analognn.kernels.backends.cpu.layout import BLOCK

_QUEUE = BLOCK // 2
_APART = _QUEUE + 16  # buffers that are a power of two apart would share a few lines of the cache
_STEP, _HIGH, _LOW, _REFERENCE, _RESULT = (_APART * slot for slot in range(1, INPUTS + 1))
_VALUES, _ADDRESSES = _APART * (INPUTS + 1), INPUTS + 2
_ARGUMENTS = numba.from_dtype(ARGUMENTS)

_train_shape, _key_words = helper(trains.train_shape), helper(trains.key_words)
_running_mean, _scaled_rate = helper(trains.running_mean), helper(trains.scaled_rate)


@intrinsic
def _job_at(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(_ARGUMENTS))

    return _ARGUMENTS(int64), emit


@helper
def _run(job: Any, formula: int, count: int, when: Any, stream: int) -> None:
    """`when` is the sample, the block and the slot."""
    words = pointer(formula, int64)
    for draw in range(words[DRAWS]):
        low, high = _key_words(job.key, when[0], when[1], when[2], stream + STREAMS * draw)
        words[words[FIRST_KEY] + draw] = high << 32 | low
    call_body(words[ADDRESS], count, job.streams, formula)


@helper
def _queue(values: Any, index: Any, at: int, constants: Any, states: Any, device: int, up: bool) -> None:
    row = 5 * device
    index[at], values[at] = device, states[device]
    values[_STEP + at], values[_REFERENCE + at] = (
        constants[row + where(up, int64(UP), DOWN)],
        constants[row + REFERENCE],
    )
    values[_HIGH + at], values[_LOW + at] = constants[row + HIGH], constants[row + LOW]


@helper
def _send(job: Any, devices: Any, count: int, when: Any) -> None:
    """The pulses in the queue."""
    if not count:
        return
    values, index = pointer(job.values, float32), pointer(job.index, int32)
    states, weights = pointer(devices.states, float32), pointer(devices.weights, float32)
    _run(job, devices.pulse, count, when, devices.stream + PULSE)
    for at in range(count):
        states[index[at]] = values[_RESULT + at]
    if devices.write:
        for at in range(count):
            values[at] = values[_RESULT + at]
        _run(job, devices.write, count, when, devices.stream + WRITE)
        for at in range(count):
            weights[index[at]] = values[_RESULT + at]
    pointer(devices.sent, int64)[0] += count


@helper
def _peak(signal: int, lines: int) -> float:
    bits, peak = pointer(signal, int32), int32(0)  # magnitudes have the order of their bits, which vectorises
    for line in range(lines):
        size = int32(bits[line] & 0x7FFFFFFF)
        peak = where(size > peak, size, peak)
    return float64(bitcast(peak, float32))


@helper
def _fire(job: Any, signal: Any, lines: int, factor: float, fired: Any, when: Any, stream: int) -> int:
    """Note the lines that fire in one slot, and count them."""
    values, index, count = pointer(job.values, float32), pointer(job.index, int32), 0
    for start in range(0, lines, _QUEUE):
        size = min(_QUEUE, lines - start)
        for at in range(size):
            index[at] = start + at
        _run(job, job.dice, size, when, stream)
        for at in range(size):
            fired[count] = start + at
            count += values[_RESULT + at] < float32(factor) * abs(signal[start + at])
    return count


@helper
def _train(job: Any, devices: Any, first: int, rows: Any, outputs: Any, shape: Any, sample: int, block: int) -> None:
    """`rows` and `outputs` are each the address of a signal, and its length. Equal signs move a weight down."""
    x, grad = pointer(rows[0], float32), pointer(outputs[0], float32)
    values, index = pointer(job.values, float32), pointer(job.index, int32)
    constants, states = pointer(devices.constants, float32), pointer(devices.states, float32)
    fired_rows = pointer(job.scratch + 4 * (job.rows + job.outputs), int32)
    fired_outputs = pointer(job.scratch + 4 * (2 * job.rows + job.outputs), int32)
    for slot in range(shape[0]):
        when, count = (sample, block, slot), 0
        output_count = _fire(job, grad, outputs[1], shape[2], fired_outputs, when, devices.stream + OUTPUTS)
        row_count = _fire(job, x, rows[1], shape[1], fired_rows, when, devices.stream + ROWS) if output_count else 0
        for i in range(output_count):
            start, is_positive, done = first + fired_outputs[i] * job.rows, grad[fired_outputs[i]] > 0, 0
            while done < row_count:
                size = min(row_count - done, _QUEUE - count)
                for j in range(size):
                    row = fired_rows[done + j]
                    _queue(values, index, count + j, constants, states, start + row, (x[row] > 0) != is_positive)
                count, done = count + size, done + size
                if count == _QUEUE:
                    _send(job, devices, count, when)
                    count = 0
        _send(job, devices, count, when)


@helper
def _read(job: Any, first: int, outputs: int, readings: Any, when: Any) -> None:
    values, index, weights = pointer(job.values, float32), pointer(job.index, int32), pointer(job.fast.weights, float32)
    for start in range(0, outputs, _QUEUE):
        size = min(_QUEUE, outputs - start)
        for at in range(size):
            index[at], values[at] = start + at, weights[first + (start + at) * job.rows]
        _run(job, job.reading, size, when, READ)
        for at in range(size):
            readings[start + at] = values[_RESULT + at]


@helper
def _through_buffer(job: Any, first: int, outputs: int, readings: Any, rate: float, earlier: int, when: Any) -> None:
    plan, values, index, count = job.plan, pointer(job.values, float32), pointer(job.index, int32), 0
    buffer, mean, past = pointer(job.buffer, float32), pointer(job.mean, float32), pointer(job.past_mean, float32)
    constants, states = pointer(job.slow.constants, float32), pointer(job.slow.states, float32)
    for output in range(outputs):
        device, value = first + output * job.rows, readings[output]
        if plan.tail:
            if earlier > 0 and earlier % plan.period == 0:
                past[device] = mean[device]
            mean[device] = float32(1 - plan.tail) * mean[device] + float32(plan.tail) * value
            value -= past[device]
        buffer[device] = level = buffer[device] + float32(rate) * value
        if abs(level) >= 1:
            buffer[device] = float32(plan.kept) * level
            if not plan.tail or earlier > plan.period:
                _queue(values, index, count, constants, states, device, level > 0)
                count += 1
        if count == _QUEUE or output == outputs - 1:
            _send(job, job.slow, count, when)
            count = 0


@helper
def _transfer(job: Any, first: int, rows: int, outputs: int, choppers: Any, transfers: int, when: Any) -> None:
    plan, row, earlier = job.plan, transfers % rows, transfers // rows
    drive, readings = job.scratch, job.scratch + 4 * job.rows
    _read(job, first + row, outputs, pointer(readings, float32), when)
    if not plan.buffered:
        pointer(drive, float32)[0] = -1  # so that a weight moves with its reading
        shape = _train_shape(1.0, _peak(readings, outputs), plan.transfer_rate, job.slow.step, plan.longest)
        _train(job, job.slow, first + row, (drive, int64(1)), (readings, outputs), shape, when[0], when[1])
        return
    rate = plan.transfer_rate * (rows if plan.per_input else 1) * choppers[row]
    _through_buffer(job, first + row, outputs, pointer(readings, float32), rate, earlier, when)
    if plan.period:
        choppers[row] *= -1 if (earlier + 1) % plan.period == 0 else 1
    elif plan.chance:
        pointer(job.index, int32)[0] = row
        _run(job, job.dice, 1, when, CHOP)
        choppers[row] *= -1 if pointer(job.values, float32)[_RESULT] < float32(plan.chance) else 1


@helper
def _send_gradient(job: Any) -> None:
    plan, blocks, first_chopper = job.plan, pointer(job.blocks, int64), 0
    devices = job.fast if plan.every else job.slow
    for block in range(job.block_count):
        group, output, outputs = blocks[5 * block], blocks[5 * block + 1], blocks[5 * block + 2]
        row, rows, transfers = blocks[5 * block + 3], blocks[5 * block + 4], job.transfers
        first = (group * job.outputs + output) * job.rows + row
        choppers, means = pointer(job.choppers + 4 * first_chopper, float32), pointer(job.peaks + 16 * block, float64)
        for sample in range(job.samples):
            x = job.x + 4 * ((group * job.samples + sample) * job.rows + row)
            grad = job.grad + 4 * ((group * job.samples + sample) * job.outputs + output)
            x_peak, grad_peak, rate = _peak(x, rows), _peak(grad, outputs), plan.rate
            if plan.averaging:
                means[0] = _running_mean(means[0], x_peak, plan.averaging)
                means[1] = _running_mean(means[1], grad_peak, plan.averaging)
                rate = _scaled_rate(rate, means[0], means[1], devices.step, plan.longest)
            if plan.buffered:
                for line in range(rows):
                    pointer(job.scratch, float32)[line] = pointer(x, float32)[line] * choppers[line]
                x = job.scratch
            shape = _train_shape(x_peak, grad_peak, rate, devices.step, plan.longest)
            _train(job, devices, first, (x, rows), (grad, outputs), shape, sample, block)
            if plan.every and (job.waited + sample + 1) % plan.every == 0:
                _transfer(job, first, rows, outputs, choppers, transfers, (sample, block, int64(0)))
                transfers += 1
        first_chopper += rows


@helper
def _send_counts(job: Any) -> None:
    values, index = pointer(job.values, float32), pointer(job.index, int32)
    constants, states = pointer(job.slow.constants, float32), pointer(job.slow.states, float32)
    devices, counts = pointer(job.counted, int64), pointer(job.counts, int64)
    for start in range(0, job.samples, _QUEUE):
        turn, count = int64(0), int64(1)
        while count:
            count = 0
            for at in range(start, min(start + _QUEUE, job.samples)):
                if abs(counts[at]) > turn:
                    _queue(values, index, count, constants, states, devices[at], counts[at] > 0)
                    count += 1
            _send(job, job.slow, count, (turn, int64(0), int64(0)))
            turn += 1


def _entry(arguments: int) -> None:
    job, streams = _job_at(arguments), stack_buffer(_ADDRESSES, int64)
    job.values, job.index = address_of(stack_buffer(_VALUES, float32)), address_of(stack_buffer(_QUEUE, int32))
    for slot in range(INPUTS + 1):
        streams[slot] = job.values + 4 * _APART * slot
    streams[INPUTS + 1], job.streams = job.index, address_of(streams)
    if job.counted:
        _send_counts(job)
    else:
        _send_gradient(job)


def compiled() -> bytes:
    return object_code(_entry, 1)
