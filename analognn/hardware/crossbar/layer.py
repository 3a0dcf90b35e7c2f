"""One layer on a crossbar, put together from its parts.

    x ─▶ range ─▶ input coding ─▶ array ─▶ read-out ─▶ digital sum ─▶ y
                                    ▲
              W ─▶ mapping ─▶ devices ◀─ update rule

Tensors stay in the model's units between the parts, and each chain of effects converts to the tile's units and back
inside its one loop. The backward pass is then the digital one, masked where a converter clipped.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from analognn._torch_private import outside_transforms, unwrapped, version
from analognn.graph import Product
from analognn.graph.introspect import ChipPoint, current_host, display, is_sharded, warn
from analognn.hardware import after_step
from analognn.hardware.crossbar.ageing import Aged, ages_to_train_for
from analognn.hardware.crossbar.array import CrossbarArray
from analognn.hardware.crossbar.circuit.layer_cost import layer_cost
from analognn.hardware.crossbar.circuit.measured import Measured
from analognn.hardware.crossbar.driving import Drive
from analognn.hardware.crossbar.effects import Normalize, Rescale
from analognn.hardware.crossbar.input_range import own_range
from analognn.hardware.crossbar.mapping import WeightMapping
from analognn.hardware.crossbar.part import Part
from analognn.hardware.crossbar.programming import ProgrammedTiles, array_columns, program_tiles
from analognn.hardware.crossbar.read_out import ReadOut
from analognn.hardware.crossbar.slices import expected_slices, slices_of
from analognn.hardware.crossbar.update_rule import RELEASED_SIGMAS, UpdateRule, clip, harm_of_clipping
from analognn.hardware.fingerprint import fingerprint_of, trained_weights
from analognn.hardware.layer import Calibration, ProgrammedLayer
from analognn.hardware.quantile import Quantile
from analognn.hardware.statistics import wide
from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import Estimate, LayerUse
from analognn.hardware.tiles import Tiles, cut
from analognn.kernels import Chain, Elementwise, StraightThrough
from analognn.kernels.elementwise import operand_names
from analognn.kernels.runtime.sparse import dense, in_layout_of
from analognn.kernels.surrogate import straight_through_shared
from analognn.nn import GaussianNoise

if TYPE_CHECKING:
    from analognn.hardware.crossbar import Crossbar


class CrossbarLayer(ProgrammedLayer["Crossbar"]):
    """Passes a call from part to part. `slices.py` gives the weights of a call, and `driving.py` multiplies by them.

    The parts' effects are gathered in three chains, `inputs`, `weights` and `outputs`, each of which is one kernel.
    A chain with nothing to do is None.
    """

    saved: ClassVar[dict[str, torch.dtype]] = ProgrammedLayer.saved | {"trained": torch.bool}
    measured: Measured | None = None  # what `write_conductances` has put in the devices' place
    _steps = 0
    _seen: tuple[int, int] | None = None  # the weights that the update rule last looked at, and their version
    _sums: Quantile | None = None  # their sizes, while `calibrate` fits the ADC
    _described_bound: float | None = None  # the chip's `out_bound`, if `calibrate` has put another in its place

    def __init__(self, hardware: Crossbar, product: Product) -> None:
        super().__init__(hardware, product)
        self.trained = False  # whether an optimiser has changed a weight that the model computes
        self.range = hardware.build_range()
        self._build_chains()
        self._build_parts()

    def _build_chains(self) -> None:
        chip = self.hardware
        noise = [GaussianNoise(chip.train_noise)] if chip.train_noise else []
        self.inputs = _in_tile_units(Chain, chip.input_effects())
        self.outputs = _in_tile_units(Chain, chip.output_effects())
        self.weights = _in_tile_units(StraightThrough, noise)

    def _build_parts(self) -> None:
        chip = self.hardware
        self.mapping, self.coding, self.array = chip.build_mapping(), chip.build_coding(), chip.build_array()
        self.read_out, self.update_rule = chip.build_read_out(), chip.build_update_rule()
        effects = (one for one in (self.outputs or nn.Identity()).modules() if isinstance(one, Elementwise))
        self.needs = {name for effect in effects for name in operand_names(effect) or ()} & self.array.provides
        # Work that would change nothing is skipped, but never that of a part which someone has swapped in.
        exact = type(self.array) is CrossbarArray and type(self.read_out) is ReadOut
        self.reads_tiles = self.outputs is not None or not exact
        is_direct = type(self.mapping) is WeightMapping and self.mapping.is_direct
        self._has_devices = bool(chip.device or chip.stuck_off or chip.stuck_on or chip.wires) or not is_direct
        self._tables: dict[tuple[int, int, torch.device], tuple[int, Tensor]] = {}  # of the ADCs, with their seed
        self._ages = ages_to_train_for(chip.device, chip.train_age)
        self.draws_noise = bool(self._ages)
        self._updates = chip.clip_sigma is not None or type(self.update_rule) is not UpdateRule
        self.train(self.training)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "needs" not in state:  # format 1 had the chains, but no parts
            del self.magnitude, self._has_ir_drop, self._has_read_noise
            self.range.chip = self.hardware
            self._build_parts()
        self._tables = {}
        vars(self).setdefault("reads_tiles", vars(self).pop("_reads_tiles", None))

    def chip_points(self, product: Product) -> dict[str, ChipPoint]:
        chip = self.hardware
        devices = ", ".join(repr(one) for one in (None if self.training else chip.device, chip.wires) if one)
        return {
            "inputs": ChipPoint(before=self.inputs),
            "weights": ChipPoint(before=self.weights if self.training else None, note=devices),
            "sums": ChipPoint(after=self.outputs, tensors=len(cut(product.rows, chip.rows))),
        }

    def forward(self, x: Tensor, matrix: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        matrix = self.weights_to_map(matrix, product)
        if self.hardware.mapping != "offset" or x.is_meta:
            return self._multiply(x, matrix, bias, product)
        # The offset cancels most of each sum, and half precision would leave only its rounding.
        kind = x.device.type
        is_cast = torch.is_autocast_enabled(kind) and x.dtype != torch.float64
        with torch.autocast(kind, enabled=False):
            y = self._multiply(wide(x), matrix, None if bias is None else wide(bias), product)
        return y.to(torch.get_autocast_dtype(kind) if is_cast else x.dtype)

    def weights_to_map(self, matrix: Tensor, product: Product) -> Tensor:
        if self.trained and product.parameter is None:
            (updated,) = self.made_once("updated", partial(self._updated, matrix))
            matrix = straight_through_shared(updated, matrix)
        return wide(matrix) if self.hardware.mapping == "offset" else matrix

    def _multiply(self, x: Tensor, matrix: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        input_range = self.range
        if input_range.calibrating:
            input_range.calibrate_on(x)
            self._measure_sums(x, matrix, product)
            return product(x, matrix, bias)
        if self.training and self._updates:
            self._expect_step(product)
        tiles = Tiles(product, cut(matrix.shape[1], self.hardware.rows))
        slices = slices_of(self, matrix, tiles, self._age_in_training())
        product.report(sum((one.held for one in slices[1:]), slices[0].held), bias)
        limit = input_range.measure(x, product)
        return Drive(self, tiles, slices)(x, self._with_headroom(limit) if self.takes_headroom else limit, bias)

    def _with_headroom(self, limit: Tensor) -> Tensor:
        adapted = self.digital_corrections
        return limit if adapted is None or adapted.headroom is None else limit * adapted.headroom.to(limit)

    def _updated(self, matrix: Tensor) -> tuple[Tensor]:
        updated = matrix.detach().clone()
        if self._only_limits_growth:  # it was trained under a number, and its checkpoint relies on the clipping
            clip(updated, RELEASED_SIGMAS)
        else:
            self.update_rule.after_step(updated)
        return (updated,)

    @property
    def _only_limits_growth(self) -> bool:
        return self.hardware.clip_sigma == "auto" and type(self.update_rule) is UpdateRule

    def _expect_step(self, product: Product) -> None:
        host = current_host.get()
        # Without gradients, only `hardware.step` can say that the weights have changed.
        wants_gradients = torch.is_grad_enabled() or (host is not None and host.wants_gradients)
        sources = partial(getattr, product, "sources") if wants_gradients else tuple
        if after_step.subscribe(self, CrossbarLayer._after_step, (product, host and host.said), updates=sources):
            self.made_once("before the step", partial(self._before_step, product))

    def _before_step(self, product: Product) -> tuple[()]:
        if (parameter := product.parameter) is not None:
            with outside_transforms():
                weight = unwrapped(parameter)
                self._seen = id(weight), version(weight)
                self.update_rule.before_step(product.storage.view(dense(weight.detach())))
        return ()

    def before_optimiser_step(self, pending: tuple[Product, set[str] | None], _: object) -> None:
        """Weights that were loaded since the training call are not the work of this step."""
        with suppress(KeyError):  # the layer has been pruned or reparametrised since it ran
            weight = pending[0].parameter  # a sharded one was seen whole in the call
            if weight is not None and not is_sharded(weight) and (id(weight), version(weight)) != self._seen:
                self._before_step(pending[0])

    def _age_in_training(self) -> Aged | None:
        """All layers of a call are of one age, which follows from the call's key."""
        if not (self.training and self._ages) or (host := current_host.get()) is None:
            return None
        return self._ages[host.shared_key("age") % len(self._ages)]

    def adc_operands(
        self, tile: int, number: int, columns: Sequence[int], axis: int, device: torch.device
    ) -> dict[str, Any]:
        """What a table ADC needs for one slice of a tile. Its errors are fixed for a chip, also in training."""
        if self.hardware.adc is None:
            return {}
        if (place := (tile, number, device)) not in self._tables or self._tables[place][0] != self.seed:
            with outside_transforms(), torch.inference_mode(False):
                key = self.key(f"tile {tile}: ADCs of slice {number}")
                self._tables[place] = self.seed, self.read_out.tables(key, columns, device)
        return {"tables": self._tables[place][1], "axis": axis}

    def _after_step(self, pending: tuple[Product, set[str] | None]) -> None:
        product, said = pending
        if (parameter := product.parameter) is None:
            # It cannot be written, so from now on the rule acts on its way to the chip.
            self.trained = self.trained or not self._only_limits_growth
        elif parameter.requires_grad and is_sharded(parameter):
            after_step.change_sharded(parameter, partial(self._update, product, said))
        elif parameter.requires_grad:
            self._update(product, said, weight := dense(parameter))
            if weight is not parameter:
                parameter.copy_(in_layout_of(parameter, weight))

    def _update(self, product: Product, said: set[str] | None, weight: Tensor) -> None:
        self._warn_of_harm(view := product.storage.view(weight), said)
        self.update_rule.after_step(view)

    def _warn_of_harm(self, weight: Tensor, said: set[str] | None) -> None:
        sigmas, self._steps = self.hardware.clip_sigma, self._steps + 1
        # Looking makes a GPU wait, and weights that suit clipping seldom stop suiting it.
        is_due = self._steps % 1000 == 1 and said is not None and "clipping" not in said and not weight.is_meta
        if is_due and isinstance(sigmas, float) and (harm := harm_of_clipping(weight, sigmas)):
            said.add("clipping")  # type: ignore[union-attr]
            warn(
                f'In "{display(self.name)}", clip_sigma={sigmas:g} {harm}. The weights are shared with the source, so '
                'your digital model changes too. For pretrained, sparse or one-signed weights, use clip_sigma="auto".'
            )

    def program(self, seed: int, product: Product) -> None:
        super().program(seed, product)
        self.measured = None

    def hold(self, measured: Measured, product: Product) -> None:
        """Put measured conductances in the place of the simulated ones."""
        self.age, self.measured, self._cache = self.present_age(product), measured, None
        self.fingerprint = fingerprint_of(trained_weights(product))

    def present_age(self, product: Product) -> float:
        """That which an evaluation would find: new weights make a new chip."""
        return self.age if self.fingerprint == fingerprint_of(trained_weights(product)) else self.earliest_age

    def realise(self, matrix: Tensor, product: Product) -> ProgrammedTiles:
        return program_tiles(self, matrix, Tiles(product, cut(matrix.shape[1], self.hardware.rows)))

    def configure(self, hardware: Crossbar) -> None:
        old = self.hardware
        super().configure(hardware)
        if type(hardware.device) is not type(old.device):
            self.age = self._starting_age()
        if hardware.out_bound != old.out_bound:
            self._described_bound = None
        self.range = hardware.build_range().continuing(self.range)
        self._build_chains()
        self._build_parts()

    @contextmanager
    def calibration(self) -> Iterator[None]:
        asked = self.calibration_asked or Calibration()
        sums = self._sums = Quantile(asked.quantile) if asked.adc and "adc" in self.calibration_options else None
        try:
            with self.range.calibration(asked.quantile):
                yield
        finally:
            self._sums = None
        if sums is not None and (size := sums.value(self.range.limit.device)):
            # Drift compensation reads single weights, which are up to 1.
            self._fit_bound(max(size / (1.0 if self._streams else self.read_input_range() or 1.0), 1.0))

    def _measure_sums(self, x: Tensor, matrix: Tensor, product: Product) -> None:
        """In the tile's units, but for a static range, which is not known yet."""
        if self._sums is None or not x.numel():
            return
        tiles, limit = Tiles(product, cut(matrix.shape[1], self.hardware.rows)), wide(x.new_ones(()))
        if self.takes_headroom:
            x = x / self._with_headroom(own_range(x, product)).to(x.dtype)
        elif self._streams:  # the bits depend on the range, for which this batch's own has to stand in
            (size := Quantile(self._sums.share)).add(x)
            limit = limit * (size.value(x.device) or 1.0)
        passes = self.coding.passes(x.clamp(-limit, limit), limit) if self._streams else [(x, limit)]
        for (drive, full_scale), (_, held, scales, _) in itertools.product(
            passes, expected_slices(self, matrix, tiles)
        ):
            assert scales is not None
            for (tile, start), scale in zip(tiles.placed(held), scales.T, strict=True):
                self._sums.add(product(drive, tile, start=start) / product.per_output(scale * full_scale))

    @property
    def has_fitted_adc(self) -> bool:
        return self._described_bound is not None

    @property
    def _streams(self) -> bool:
        return self.hardware.accumulate == "digital"

    def _fit_bound(self, bound: float | None) -> None:
        """Give the ADC another range, or with None the one that the chip was described with."""
        described = self._described_bound or self.hardware.out_bound
        self._described_bound = None if bound is None else described
        if (chip := self.hardware.replace(out_bound=bound or described)) != self.hardware:
            assert self.outputs is not None
            pairs = zip(list(self.outputs)[1:-1], chip.output_effects(), strict=True)
            self.outputs = _in_tile_units(Chain, [old if old.state_dict() else new for old, new in pairs])
            self.hardware, self._cache = chip, None
            for part in (one for one in self.children() if isinstance(one, Part)):
                part.chip = chip
            self.train(self.training)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._described_bound is not None:
            destination[f"{prefix}out_bound"] = torch.tensor(self.hardware.out_bound, dtype=torch.float64, device="cpu")
        if self.measured is not None:
            destination[f"{prefix}measured"] = self.measured.planes
            destination[f"{prefix}measured_for"] = torch.tensor(self.measured.written_for, device="cpu")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state = dict(state)
        if f"{prefix}measured" in state and f"{prefix}measured_for" in state:
            planes = state.pop(f"{prefix}measured").to("cpu", copy=True)
            self.measured = Measured(planes, state.pop(f"{prefix}measured_for").item())
        elif f"{prefix}seed" in state:
            self.measured = None
        if self.hardware.out_bound is not None and f"{prefix}out_bound" in state:
            self._fit_bound(state.pop(f"{prefix}out_bound").item())
        elif self._described_bound is not None and f"{prefix}seed" in state:
            self._fit_bound(None)
        super()._load_from_state_dict(state, prefix, *rest)

    @property
    def calibration_options(self) -> tuple[str, ...]:
        return ("quantile",) if self.hardware.out_bound is None else ("quantile", "adc")

    @property
    def _converts(self) -> bool:
        return self.inputs is not None or self.outputs is not None

    @property
    def has_input_range(self) -> bool | None:
        return bool(self.range.steps) if self._converts and not self.takes_headroom else None

    def read_input_range(self) -> float | None:
        return abs(self.range.limit.item()) if self.has_input_range else None

    def write_input_range(self, value: float) -> None:
        self.range.fix(value)

    @property
    def takes_headroom(self) -> bool:
        return self.hardware.input_range == "per_vector"

    def columns_of_tiles(self, product: Product) -> tuple[int, ...]:
        """The groups of a convolution lie side by side, unless it matters which devices share an array."""
        has_arrays = self.hardware.wires or self.measured
        return array_columns(self.hardware, product) if has_arrays else cut(product.outputs, self.hardware.cols)

    def describe_tiles(self, product: Product) -> str:
        rows, columns = cut(product.rows, self.hardware.rows), self.columns_of_tiles(product)
        slices = f", {self.hardware.slices} slices" if self.hardware.slices > 1 else ""
        return f"{len(rows) * len(columns)} of {rows[0]} × {columns[0]}{slices}{', measured' if self.measured else ''}"

    def cost(self, use: LayerUse, technology: Technology) -> Estimate | None:
        if use.matrix.is_complex():  # only a chip that changes nothing takes them
            return None
        return layer_cost(self, use, array_columns(self.hardware, use.product), technology)

    @property
    def takes_complex(self) -> bool:
        """Conductances and converters are real, so only a chip that changes nothing does."""
        converts = self.inputs is not None or self.weights is not None or self.reads_tiles
        return not (converts or self._has_devices or self._updates)

    @property
    def needs_programming(self) -> bool:
        return self._has_devices or self.measured is not None

    @property
    def earliest_age(self) -> float:
        return 0.0 if self.hardware.device is None else self.hardware.device.earliest_age

    @property
    def ages(self) -> bool:
        return self.hardware.device is not None and self.hardware.device.ages

    def check_age(self, seconds: float) -> None:
        if self.measured is not None:
            raise ValueError(
                f'"{display(self.name)}" holds measured conductances, which cannot be aged. Call '
                "ann.hardware.program to go back to simulated devices, then drift, and then write those that you "
                "measured at that age."
            )
        if self.hardware.device is not None:
            self.hardware.device.check_age(seconds)


def _in_tile_units(kind: type[Chain], effects: Sequence[nn.Module]) -> Chain | None:
    return kind(Normalize(), *effects, Rescale()) if effects else None
