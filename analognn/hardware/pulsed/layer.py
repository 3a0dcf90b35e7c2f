"""One layer that is trained on its chip."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from analognn._torch_private import transform_depth
from analognn.graph import GraphError, Product
from analognn.graph.introspect import ChipPoint, active_replicas, current_host, display
from analognn.hardware.crossbar.circuit.bound_management import factors
from analognn.hardware.crossbar.effects import Normalize, Rescale
from analognn.hardware.layer import ProgrammedLayer
from analognn.hardware.pulsed.ageing import aged
from analognn.hardware.pulsed.memory import DeviceMemory
from analognn.hardware.pulsed.passes import Passes, RescaleReading, Wiring
from analognn.hardware.pulsed.pulsing.job import Block
from analognn.hardware.pulsed.step_cost import forward_cost, step_cost
from analognn.hardware.pulsed.stepping import Stepping
from analognn.hardware.pulsed.vectors import from_vectors, to_vectors
from analognn.hardware.statistics import wide
from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import Estimate, LayerUse, StepUse
from analognn.hardware.tiles import cut
from analognn.kernels import Chain, StraightThrough, straight_through

if TYPE_CHECKING:
    from analognn.hardware.pulsed import PulsedCrossbar

_MUCH_CLIPPED = 0.25  # of the weights' sum of squares


class PulsedLayer(ProgrammedLayer["PulsedCrossbar"]):
    """`passes.py` multiplies, `stepping.py` follows the optimiser, and `memory.py` holds the devices."""

    draws_noise = True  # the pulses follow the call's key
    takes_other_weights = False  # its devices hold what pulses have left there
    _chip = -1, 0  # a seed, and its `chip_key`

    def __init__(self, hardware: PulsedCrossbar, product: Product) -> None:
        super().__init__(hardware, product)
        self.shape = product.groups, product.outputs // product.groups, product.rows
        self.stepping = Stepping(self)
        self._build()

    def _build(self) -> None:
        chip, (groups, outputs, rows) = self.hardware, self.shape
        arrays = list(itertools.product(_spans(rows, chip.rows), _spans(outputs, chip.cols)))
        blocks = (Block(group, *outputs, *rows) for group in range(groups) for rows, outputs in arrays)
        self.memory = DeviceMemory(chip, (groups * outputs, rows), tuple(blocks))
        self.inputs = _converter(chip.input_effects(), Rescale())
        self.outputs = _converter(chip.output_effects(), RescaleReading())
        self.backward_inputs = _converter(chip.input_effects(backward=True), Rescale())
        self.backward_outputs = _converter(chip.output_effects(backward=True), RescaleReading())
        self.wiring = Wiring(
            tuple(rows for rows, _ in arrays),
            tuple(outputs for _, outputs in arrays),
            *(self.inputs, self.outputs, self.backward_inputs, self.backward_outputs),
            bound=chip.out_bound or math.inf,
            repeats=tuple(factors(chip.dac_bits)[1:]) if chip.bound_management else (),
        )
        self.stepping.use(chip.update)
        self.train(self.training)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"stepping": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.stepping = Stepping(self)
        self.stepping.use(self.hardware.update)

    @property
    def chip_key(self) -> int:
        """It picks the devices."""
        if self._chip[0] != self.seed:
            self._chip = self.seed, self.key("devices")
        return self._chip[1]

    def forward(self, x: Tensor, matrix: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        self._check_call(matrix)
        if x.is_meta:
            return product(x, matrix, bias)
        # Rounding to half precision would be a further converter.
        if torch.is_autocast_enabled(kind := "cpu" if x.is_cpu else x.device.type) and x.dtype != torch.float64:
            with torch.autocast(kind, enabled=False):
                return self.forward(wide(x), matrix, bias, product).to(torch.get_autocast_dtype(kind))
        if x.element_size() < 4:
            return self.forward(wide(x), matrix, bias, product).to(x.dtype)
        held, gain = (self._holding(matrix), 1.0) if self.training else self.programmed(matrix, product)
        self.stepping.was_shown = held is matrix
        if (site := self.weight_site(product)).is_open:
            held = matrix = site(straight_through(held, wide(matrix)), held.new_tensor(gain), None, None)
        product.report(held := held.detach(), bias)
        vectors, axes = to_vectors(x, product)
        passes = Passes(self.wiring, self.stepping, product, gain)
        return from_vectors(passes(vectors, wide(matrix), held, None if bias is None else wide(bias)), axes, product)

    def _check_call(self, matrix: Tensor) -> None:
        if transform_depth():
            raise GraphError(
                f'"{display(self.name)}" has an analog backward pass, which torch.func cannot follow. Use backward().'
            )
        is_trained = matrix.requires_grad and torch.is_grad_enabled()
        if is_trained and (replicas := active_replicas()) is not None and replicas.process_group.size() > 1:
            raise GraphError(
                f'"{display(self.name)}" is trained by pulses, which DDP (DistributedDataParallel) and FSDP cannot '
                "average: each rank's devices would go their own way. Train a PulsedCrossbar in one process."
            )
        if (host := current_host.get()) is not None:
            self.stepping.said = host.said

    def _holding(self, matrix: Tensor) -> Tensor:
        held = self.memory.holding(matrix, self.chip_key)
        if held is not matrix and not self.memory.counters.steps and "bounds" not in self.stepping.said:
            (low, high), weights = self.hardware.device.bounds, wide(matrix.detach())
            if (weights - weights.clamp(low, high)).square().sum() > _MUCH_CLIPPED * weights.square().sum():
                self.stepping.say_once(
                    "bounds",
                    f"has weights of up to {float(weights.abs().max()):.3g}, but its devices hold only {low:g} to "
                    f"{high:g}. They are clipped, and training writes that to the model. Raise the device's bound.",
                )
        return held

    def realise(self, matrix: Tensor, product: Product) -> tuple[Tensor, float]:
        return aged(self, self._holding(matrix)) if self.needs_programming else (self._holding(matrix), 1.0)

    def before_optimiser_step(self, stepping: Stepping, optimizer: Optimizer) -> None:
        stepping.before(optimizer)

    def configure(self, hardware: PulsedCrossbar) -> None:
        old, memory = self.hardware, self.memory
        super().configure(hardware)
        if type(hardware.ageing) is not type(old.ageing):
            self.age = self._starting_age()
        self._build()
        self.memory.continuing(memory)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: tensor for name, tensor in self.memory.state().items()})

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        state, names = dict(state), list(self.memory.state())
        missing += [prefix + name for name in names if strict and prefix + name not in state]
        self.memory.load({name: state.pop(prefix + name) for name in names if prefix + name in state})
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

    def chip_points(self, product: Product) -> dict[str, ChipPoint]:
        arrays, chip = len(self.wiring.rows), self.hardware
        return {
            "inputs": ChipPoint(before=self.inputs, tensors=arrays, backward=self.backward_outputs or Chain()),
            "weights": ChipPoint(note=f"{type(chip.device).__name__}, trained by {type(chip.update).__name__}"),
            "sums": ChipPoint(after=self.outputs, tensors=arrays, backward=self.backward_inputs or Chain()),
        }

    def cost(self, use: LayerUse, technology: Technology) -> Estimate:
        return forward_cost(self, use, technology)

    def step_cost(self, use: StepUse, technology: Technology) -> Estimate | None:
        return step_cost(self, use, technology)

    def describe_tiles(self, product: Product) -> str:
        first = self.memory.blocks[0]
        return f"{len(self.memory.blocks)} of {first.rows} × {first.outputs}"

    @property
    def takes_complex(self) -> bool:
        return False

    @property
    def earliest_age(self) -> float:
        return 0.0 if self.hardware.ageing is None else self.hardware.ageing.earliest_age

    @property
    def ages(self) -> bool:
        return self.hardware.ageing is not None and self.hardware.ageing.ages

    @property
    def needs_programming(self) -> bool:
        return self.age != self.earliest_age

    def check_age(self, seconds: float) -> None:
        if self.hardware.ageing is not None:
            self.hardware.ageing.check_age(seconds)


def _spans(length: int, limit: int | None) -> list[tuple[int, int]]:
    sizes = cut(length, limit)
    return list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))


def _converter(effects: Sequence[nn.Module], rescale: nn.Module) -> Chain | None:
    """No gradient is masked where a converter clipped."""
    return StraightThrough(Normalize(), *effects, rescale) if effects else None
