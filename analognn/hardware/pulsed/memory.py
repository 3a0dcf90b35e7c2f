"""What the devices and the digital counters of one pulsed layer hold."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from analognn.hardware.pulsed.devices import HIGH, LOW, REFERENCE
from analognn.hardware.pulsed.pulsing import reference, trains
from analognn.hardware.pulsed.pulsing.fast import CpuLoop
from analognn.hardware.pulsed.pulsing.formulas import ColumnReading, Pulse, WriteError
from analognn.hardware.pulsed.pulsing.job import Block, Devices, Job, PulsePlan
from analognn.hardware.pulsed.updates import TikiTaka
from analognn.hardware.statistics import wide
from analognn.kernels import derive, stream_id
from analognn.kernels.reductions import same_bits

if TYPE_CHECKING:
    from analognn.hardware.pulsed import PulsedCrossbar

_UNWRITTEN = -1
_SWEEPS = 8  # mixed precision sends a device no more pulses in a step than would cross its range this often


@dataclass
class Counters:
    chip: int = _UNWRITTEN  # the key of the chip to whose devices the weights were written
    steps: int = 0
    samples: int = 0
    transfers: int = 0
    pulses: int = 0
    fast_pulses: int = 0


class DeviceMemory:
    """The tensors are flat, and stay float32 whatever the model's type. Their names are keys of the `state_dict`.

    | Name | What it holds |
    |---|---|
    | `weights`, `fast` | What is read from each device of the two arrays |
    | `weights_state`, `fast_state` | The same without write noise, for devices that have any |
    | `buffer`, `mean`, `past_mean` | The update's digital matrices |
    | `choppers`, `peaks` | Each block's signs of its inputs, and its two running means |

    A chip's key, given as `chip`, picks the devices' constants. They are drawn when they are needed, and never stored.
    """

    def __init__(self, hardware: PulsedCrossbar, shape: tuple[int, int], blocks: tuple[Block, ...]) -> None:
        self.hardware, self.shape, self.blocks, self.counters = hardware, shape, blocks, Counters()
        update, size = hardware.update, shape[0] * shape[1]
        self.kinds = {"weights": hardware.device}
        if "fast" in update.hidden:
            self.kinds["fast"] = getattr(update, "fast_device", None) or hardware.device
        names = ["weights", *update.hidden, *(f"{name}_state" for name, one in self.kinds.items() if one.write_noise)]
        self.tensors = {name: torch.zeros(size, dtype=torch.float32, device="cpu") for name in names}
        if "fast" in names and "buffer" in names:
            self.tensors["choppers"] = torch.ones(sum(one.rows for one in blocks), dtype=torch.float32, device="cpu")
            self.tensors["peaks"] = torch.zeros(2 * len(blocks), dtype=torch.float64, device="cpu")
        self._sizes = {name: len(tensor) for name, tensor in self.tensors.items()}
        self._forget()

    def _forget(self) -> None:
        self._drawn: tuple[int, dict[str, Devices]] | None = None
        self._matrix: Tensor | None = None  # a view of the weights, once all sizes have been checked
        self._loop, self._reading = CpuLoop(), ColumnReading(self.hardware.output_effects())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_drawn": None, "_matrix": None, "_loop": None, "_reading": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def state(self) -> dict[str, Tensor]:
        counters = {name: torch.tensor(count, device="cpu") for name, count in vars(self.counters).items()}
        return self.tensors | counters

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Any size is taken, since a layer that has yet to run may have its rows and outputs the wrong way round."""
        with torch.inference_mode(False):
            for name in self.tensors.keys() & state.keys():
                self.tensors[name] = state[name].detach().to(self.tensors[name], copy=True).flatten()
        for name in (field.name for field in fields(Counters) if field.name in state):
            setattr(self.counters, name, int(state[name]))
        self._matrix = None

    def continuing(self, old: DeviceMemory) -> DeviceMemory:
        """After `configure`. Other devices are written afresh, and another method starts with nothing hidden."""
        self.counters = old.counters
        if self.kinds["weights"] != old.kinds["weights"]:
            self.counters.chip = _UNWRITTEN
        is_same = type(self.hardware.update) is type(old.hardware.update) and self.kinds == old.kinds
        keeps_all = is_same and self.blocks == old.blocks
        if not keeps_all and _gamma(old.hardware):  # the fast array was part of the weights
            self.counters.chip = _UNWRITTEN
        if not keeps_all:
            self.counters.transfers = 0
        self.load({name: one for name, one in old.tensors.items() if keeps_all or name.startswith("weights")})
        return self

    def _on(self, device: torch.device) -> Tensor:
        """Bring the tensors to a device, and check their sizes, on which the loop relies. Returns the matrix."""
        if self._matrix is None or self._matrix.device != device:
            for name, tensor in self.tensors.items():
                if len(tensor) != self._sizes[name]:
                    raise ValueError(
                        f'A pulsed layer was given {len(tensor)} values for its "{name}", and has {self._sizes[name]}. '
                        "Load a checkpoint into a network with the same layers, rows and cols as the one that saved it."
                    )
            with torch.inference_mode(False):
                self.tensors = {name: tensor.to(device) for name, tensor in self.tensors.items()}
                self._matrix = self.tensors["weights"].view(self.shape)
            if self._drawn is not None:
                arrays = self._drawn[1].items()
                self._drawn = self._drawn[0], {name: self._rebound(name, one) for name, one in arrays}
        return self._matrix

    def _rebound(self, name: str, old: Devices) -> Devices:
        weights, states = self.tensors[name], self.tensors.get(f"{name}_state", self.tensors[name])
        return old._replace(constants=old.constants.to(weights.device), states=states, weights=weights)

    def _devices(self, chip: int, device: torch.device) -> dict[str, Devices]:
        self._on(device)
        if self._drawn is None or self._drawn[0] != chip:
            arrays, flat, self._loop = {}, self.tensors["weights"], CpuLoop()
            for (name, kind), stream in zip(self.kinds.items(), (trains.SLOW, trains.FAST), strict=False):
                with torch.inference_mode(False), torch.no_grad():
                    constants = kind.constants(len(flat), _keys(chip, name), device)
                write = WriteError(kind.write_noise * kind.step) if kind.write_noise else None
                arrays[name] = self._rebound(
                    name, Devices(constants, flat, flat, kind.step, Pulse(kind), write, stream)
                )
            self._drawn = chip, arrays
        return self._drawn[1]

    def shown(self, device: torch.device) -> Tensor:
        """The matrix that the passes multiply by, in float32."""
        matrix, gamma = self._on(device), _gamma(self.hardware)
        return matrix + gamma * self.tensors["fast"].view(self.shape) if gamma else matrix

    def shows(self, matrix: Tensor, chip: int) -> bool:
        if self.counters.chip != chip:
            return False
        shown = self.shown(matrix.device)
        return same_bits(shown if shown.dtype is matrix.dtype else shown.to(matrix.dtype), matrix)

    def holding(self, matrix: Tensor, chip: int) -> Tensor:
        """What the devices would hold if they were set to `matrix`, or that itself if they hold it."""
        if matrix.element_size() >= 4 and self.shows(matrix, chip):
            return matrix
        clipped = _clipped(wide(matrix.detach()), self._devices(chip, matrix.device)["weights"])
        if self.counters.chip != chip:
            return clipped
        shown = self.shown(matrix.device)
        return torch.where(shown.to(matrix.dtype) == matrix, shown, clipped)

    def write(self, matrix: Tensor, chip: int) -> None:
        """Set the devices exactly, within their bounds. What is hidden behind a weight that changes is cleared."""
        arrays, is_new = self._devices(chip, matrix.device), self.counters.chip != chip
        changed = (self.shown(matrix.device).to(matrix.dtype) != matrix).flatten() | is_new
        values = {"weights": matrix.flatten().float()}
        for name, tensor in self.tensors.items():
            if name not in ("choppers", "peaks"):
                array = name.removesuffix("_state")
                value = values.get(array, torch.zeros_like(tensor))
                tensor.copy_(torch.where(changed, _clipped(value, arrays[array]) if array in arrays else value, tensor))
        self.counters.chip = chip

    def send_gradient(self, x: Tensor, grad: Tensor, lr: float, key: int) -> None:
        """Pulse the samples, which are `[samples, lines]` or `[groups, samples, lines]`, contiguous and float32."""
        counters, samples = self.counters, x.shape[-2]
        if not samples:
            return
        job = self._job(self.hardware.update.plan(lr, samples, self.hardware.device), key, x.device)
        slow, fast = (self._loop if self._loop.serves(job) else reference).send_gradient(job, x, grad)
        counters.pulses, counters.fast_pulses = counters.pulses + slow, counters.fast_pulses + fast
        counters.transfers += (job.waited + samples) // job.plan.every if job.plan.every else 0
        counters.samples += samples

    def send_change(self, change: Tensor, key: int) -> None:
        """Add an optimiser's change to the buffer, and send the whole steps that it then holds."""
        job, buffer, device = self._job(PulsePlan(), key, change.device), self.tensors["buffer"], self.hardware.device
        buffer += change.flatten().float()
        (devices,) = (buffer.abs() >= device.step).nonzero(as_tuple=True)
        steps = (buffer[devices] / device.step).trunc()
        buffer[devices] -= steps * device.step
        most = int(_SWEEPS * (device.bounds[1] - device.bounds[0]) / device.step)
        counts = steps.clamp(-most, most).long()
        (self._loop if self._loop.serves(job) else reference).send_counts(
            job, devices[counts != 0], counts[counts != 0]
        )
        self.counters.pulses += int(counts.abs().sum())

    def _job(self, plan: PulsePlan, key: int, device: torch.device) -> Job:
        counters, arrays = self.counters, self._devices(self.counters.chip, device)
        counters.steps += 1
        each_batch = getattr(self.hardware.update, "transfer_every", "batch") == "batch"
        waited = 0 if each_batch else counters.samples % plan.every
        hidden = map(self.tensors.get, ("buffer", "mean", "past_mean", "choppers", "peaks"))
        # Under one `noise_key`, every step still gets other pulses.
        key, slow, fast = derive(key, counters.steps), arrays["weights"], arrays.get("fast")
        return Job(plan, key, self.blocks, slow, fast, self._reading, waited, counters.transfers, *hidden)


def _gamma(hardware: PulsedCrossbar) -> float:
    return hardware.update.gamma if isinstance(hardware.update, TikiTaka) else 0.0


def _keys(chip: int, array: str) -> Callable[[str], int]:
    return lambda name: derive(chip, stream_id(f"{array}: {name}"))


def _clipped(values: Tensor, devices: Devices) -> Tensor:
    low, high = (devices.constants[:, bound] - devices.constants[:, REFERENCE] for bound in (LOW, HIGH))
    return values.clamp(low.view(values.shape).to(values.dtype), high.view(values.shape).to(values.dtype))
