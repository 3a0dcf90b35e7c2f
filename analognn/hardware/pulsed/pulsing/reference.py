"""A step's pulses in plain torch, for any device.

It lists the coincidences of many samples at once, and sends them in rounds: each device's first pulse, then each one's
second. So the number of operations follows the most pulses that one device gets, and not the number of samples.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from analognn.hardware.pulsed.devices import DOWN, HIGH, LOW, REFERENCE, UP
from analognn.hardware.pulsed.pulsing import trains
from analognn.hardware.pulsed.pulsing.job import Devices, Job
from analognn.kernels.ir.random_bits import random_bits, to_normal, to_uniform

_MOST_PAIRS = 2**25  # of slots and devices that are looked at together


class _KeyedNoise(NamedTuple):
    """For the lines or devices with these `numbers`. All tensors broadcast against each other."""

    key: int
    numbers: Tensor
    sample: Any
    block: int
    slot: Any
    streams: Any  # an iterator, with one for each draw

    def _bits(self) -> Tensor:
        words = trains.key_words(self.key, self.sample, self.block, self.slot, next(self.streams))
        return random_bits(
            self.numbers.int(), *(torch.as_tensor(one, device=self.numbers.device).int() for one in words)
        )

    def normal(self) -> Tensor:
        return to_normal(self._bits())

    def uniform(self) -> Tensor:
        return to_uniform(self._bits())


def _noise(job: Job, index: Tensor, sample: Any, block: int, slot: Any, stream: int) -> _KeyedNoise:
    return _KeyedNoise(job.key, index, sample, block, slot, iter(range(stream, 2**16, trains.STREAMS)))


class _Pulses(NamedTuple):
    """One entry for each pulse, in the order of time."""

    sample: Tensor
    slot: Tensor
    device: Tensor
    up: Tensor

    def where(self, chosen: Tensor) -> _Pulses:
        return _Pulses(*(one[chosen] for one in self))


def _send_one_each(job: Job, devices: Devices, block: int, pulses: _Pulses) -> None:
    constants, place = devices.constants[pulses.device], (pulses.device, pulses.sample, block, pulses.slot)
    step = torch.where(pulses.up, constants[:, UP], constants[:, DOWN])
    operands = step, constants[:, HIGH], constants[:, LOW], constants[:, REFERENCE]
    noise = _noise(job, *place, devices.stream + trains.PULSE)
    devices.states[pulses.device] = states = devices.pulse.formula(devices.states[pulses.device], noise, *operands)
    if devices.write is not None:
        noise = _noise(job, *place, devices.stream + trains.WRITE)
        devices.weights[pulses.device] = devices.write.formula(states, noise, *operands)


def _send(job: Job, devices: Devices, block: int, pulses: _Pulses) -> int:
    by_device, order = pulses.device.sort(stable=True)
    turn = torch.arange(len(order), device=order.device) - torch.searchsorted(by_device, by_device)
    for chosen in order[turn.argsort(stable=True)].split(turn.bincount().tolist()) if len(order) else ():
        _send_one_each(job, devices, block, pulses.where(chosen))
    return len(order)


def send_counts(job: Job, devices: Tensor, counts: Tensor) -> None:
    """Give each of these `devices` of the weights so many pulses, upwards for a positive count."""
    turn = 0
    while len(devices):
        time = torch.full_like(devices, turn)
        _send_one_each(job, job.slow, 0, _Pulses(time, torch.zeros_like(time), devices, counts > 0))
        turn += 1
        devices, counts = devices[left := counts.abs() > turn], counts[left]


def send_gradient(job: Job, x: Tensor, grad: Tensor) -> tuple[int, int]:
    """Pulse the samples one after another. Returns the numbers of pulses to the slow and to the fast array."""
    (x, grad), sent, first_chopper = (one.view(-1, *one.shape[-2:]) for one in (x, grad)), [0, 0], 0
    for number, block in enumerate(job.blocks):
        first = (block.group * grad.shape[2] + block.output) * x.shape[2] + block.row
        lines = [torch.arange(count, device=x.device) for count in (block.outputs, block.rows)]
        choppers = None if job.choppers is None else job.choppers.narrow(0, first_chopper, block.rows)
        work = _BlockWork(job, number, first + lines[0][:, None] * x.shape[2] + lines[1], choppers, sent)
        work.run(
            x[block.group].narrow(1, block.row, block.rows), grad[block.group].narrow(1, block.output, block.outputs)
        )
        first_chopper += block.rows
    return sent[0], sent[1]


class _BlockWork:
    def __init__(self, job: Job, number: int, devices: Tensor, choppers: Tensor | None, sent: list[int]) -> None:
        self.job, self.plan, self.number, self.choppers, self.sent = job, job.plan, number, choppers, sent
        self.devices = devices  # `[outputs, rows]`, their numbers in the layer
        self.transfers = job.transfers

    def run(self, x: Tensor, grad: Tensor) -> None:
        job, plan, rows = self.job, self.plan, x.shape[1]
        together = max(_MOST_PAIRS // (plan.longest * self.devices.numel()), 1)
        together = min(together, rows * plan.every) if plan.every else together  # no column is read twice
        samples = torch.arange(len(x), device=x.device)
        for times, inputs, grads in zip(samples.split(together), x.split(together), grad.split(together), strict=True):
            which, slot, output, row = self._coincidences(job.fast or job.slow, times, inputs, grads, None)
            up = (inputs[which, row] > 0) != (grads[which, output] > 0)
            pulses = _Pulses(times[which], slot, self.devices[output, row], up)
            if job.fast is None:
                self.sent[0] += _send(job, job.slow, self.number, pulses)
                continue
            # Each column gets the pulses up to its reading, is read, and gets the rest.
            times = times[(job.waited + times + 1) % plan.every == 0]
            transfers = self.transfers + torch.arange(len(times), device=x.device)
            read_at = torch.full((rows,), len(x), device=x.device).index_put_((transfers % rows,), times)
            early = pulses.sample <= read_at[row]
            self._send_chopped(pulses.where(early), row[early])
            self._transfer(times, transfers % rows, transfers // rows)
            self._send_chopped(pulses.where(~early), row[~early])
            self.transfers += len(times)

    def _send_chopped(self, pulses: _Pulses, row: Tensor) -> None:
        assert self.job.fast is not None
        if self.choppers is not None:
            pulses = pulses._replace(up=pulses.up != (self.choppers[row] < 0))
        self.sent[1] += _send(self.job, self.job.fast, self.number, pulses)

    def _coincidences(
        self, devices: Devices, times: Tensor, x: Tensor, grad: Tensor, rate: float | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The position in `times`, the slot, the output and the row of each. A `rate` of None is the gradient's."""
        plan, peaks = self.plan, list(zip(x.abs().amax(1).tolist(), grad.abs().amax(1).tolist(), strict=True))
        rates = self._rates(peaks, devices.step) if rate is None else [rate] * len(peaks)
        shapes = [
            trains.train_shape(*two, one, devices.step, plan.longest) for two, one in zip(peaks, rates, strict=True)
        ]
        slots, x_factor, grad_factor = torch.tensor(shapes, dtype=torch.float64, device="cpu").to(x).unbind(1)
        which, slot = (torch.arange(plan.longest, device=x.device) < slots[:, None]).nonzero(as_tuple=True)

        def fires(signal: Tensor, factor: Tensor, stream: int) -> Tensor:
            lines, stream = torch.arange(signal.shape[1], device=x.device), devices.stream + stream
            dice = _noise(self.job, lines, times[which, None], self.number, slot[:, None], stream).uniform()
            return dice < (factor[:, None] * signal.abs())[which]

        moment, output = fires(grad, grad_factor, trains.OUTPUTS).nonzero(as_tuple=True)
        pair, row = fires(x, x_factor, trains.ROWS)[moment].nonzero(as_tuple=True)
        return which[moment[pair]], slot[moment[pair]], output[pair], row

    def _rates(self, peaks: list[tuple[float, float]], step: float) -> list[float]:
        plan, stored = self.plan, self.job.peaks
        if not plan.averaging or stored is None:
            return [plan.rate] * len(peaks)
        (x_mean, grad_mean), rates = stored.view(-1, 2)[self.number].tolist(), []
        for x_peak, grad_peak in peaks:
            x_mean = trains.running_mean(x_mean, x_peak, plan.averaging)
            grad_mean = trains.running_mean(grad_mean, grad_peak, plan.averaging)
            rates.append(trains.scaled_rate(plan.rate, x_mean, grad_mean, step, plan.longest))
        stored.view(-1, 2)[self.number] = stored.new_tensor([x_mean, grad_mean])
        return rates

    def _transfer(self, times: Tensor, rows: Tensor, earlier: Tensor) -> None:
        """Read the columns of these inputs, each of which has had so many `earlier` readings."""
        job, plan, devices = self.job, self.plan, self.devices.T[rows]
        assert job.fast is not None
        if not len(times):
            return
        outputs = torch.arange(devices.shape[1], device=times.device)
        noise = _noise(job, outputs, times[:, None], self.number, 0, trains.READ)
        values = job.reading.formula(job.fast.weights[devices], noise)
        if plan.buffered:
            which, output, up = self._through_buffer(values, devices, rows, earlier[:, None])
            slot = torch.zeros_like(which)
        else:
            drive = torch.ones_like(values[:, :1])
            which, slot, output, _ = self._coincidences(job.slow, times, drive, values, plan.transfer_rate)
            up = values[which, output] > 0
        self.sent[0] += _send(job, job.slow, self.number, _Pulses(times[which], slot, devices[which, output], up))
        if self.choppers is not None and plan.period:
            self.choppers[rows[(earlier + 1) % plan.period == 0]] *= -1
        elif self.choppers is not None and plan.chance:
            self.choppers[rows[_noise(job, rows, times, self.number, 0, trains.CHOP).uniform() < plan.chance]] *= -1

    def _through_buffer(
        self, values: Tensor, devices: Tensor, rows: Tensor, earlier: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        job, plan = self.job, self.plan
        assert job.buffer is not None and self.choppers is not None
        if job.mean is not None and job.past_mean is not None:
            mean = job.mean[devices]
            has_flipped = (earlier > 0) & (earlier % plan.period == 0)
            job.past_mean[devices] = past = torch.where(has_flipped, mean, job.past_mean[devices])
            job.mean[devices] = (1 - plan.tail) * mean + plan.tail * values
            values = values - past
        rate = plan.transfer_rate * (self.devices.shape[1] if plan.per_input else 1)
        buffer = job.buffer[devices] + rate * (self.choppers[rows, None] * values)
        is_full = buffer.abs() >= 1
        job.buffer[devices] = torch.where(is_full, plan.kept * buffer, buffer)
        which, output = (is_full & (earlier > plan.period) if plan.tail else is_full).nonzero(as_tuple=True)
        return which, output, buffer[which, output] > 0
