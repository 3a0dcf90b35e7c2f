"""What `build` returns: the module that computes one layer, and the hooks through which a chip is operated."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from analognn._torch_private import children_by_name, transform_depth
from analognn.graph import GraphError, Product
from analognn.graph.introspect import ChipPoint, ChipState, Imprint, LayerFacts, current_host, display
from analognn.hardware.adaptation import Adaptation
from analognn.hardware.chip_row import ChipRow
from analognn.hardware.fingerprint import fingerprint_of, trained_weights
from analognn.hardware.functorch_support import ONE_CHIP, on_plain_tensors
from analognn.hardware.technology import Technology
from analognn.hardware.technology.estimate import Estimate, LayerUse, StepUse
from analognn.kernels import derive, stream_id

H = TypeVar("H")

_UNPROGRAMMED = -1  # a fingerprint that no weight has

QUANTILE = 0.99995


class Calibration(NamedTuple):
    """What `calibrate` was asked for."""

    quantile: float = QUANTILE
    adc: bool = False


class ChipLayer(nn.Module, Generic[H]):
    """One layer on a chip. A subclass defines `forward(x, matrix, bias, product)`, and the hooks that apply to it.

    A hook is a method or property that the library's functions ask the layer for. All are optional:

    - `ann.hardware.configure` uses `check_settings` and `configure`.
    - `ann.hardware.calibrate` uses `calibration`, `has_input_range` and `calibration_options`.
    - `ann.hardware.read_ranges`, `ann.hardware.write_ranges` and `ann.hardware.adapt` use `read_input_range` and
      `write_input_range`.
    - `ann.hardware.program` uses `program`.
    - `ann.hardware.drift` uses `ages`, `check_age` and `drift`.
    - `ann.hardware.cost` and `ann.hardware.search` use `cost` and `step_cost`.
    - `ann.convert` uses `takes_complex` and `share_lost`.
    - `ann.on_chip` uses `chip_points`.
    - `net.summary()` uses `describe_tiles`.
    - The capture of a CUDA graph uses `capture_obstacle`.

    Args:
        hardware: The chip's description, kept as `self.hardware`.
        product: The layer that it computes.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> class Weak(ann.hardware.ChipLayer):
        ...     def forward(self, x, matrix, bias, product):
        ...         return product(x, 0.9 * matrix, bias)
        >>> class Chip:
        ...     def build(self, product):
        ...         return Weak(self, product)
        >>> y = ann.convert(model, Chip(), x)(x)
    """

    is_hardware = True
    takes_other_weights = True  # whether `adapt` may give it scaled or rotated ones
    calibration_asked: Calibration | None = None  # set while `calibration` is open

    def __init__(self, hardware: H, product: Product) -> None:
        super().__init__()
        self.hardware = hardware
        self.name = product.name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (adaptation := self.digital_corrections) is None:
            return super().__call__(*args, **kwargs)
        return adaptation.around(self, super().__call__, *args, **kwargs)

    @property
    def digital_corrections(self) -> Adaptation | None:
        """The digital corrections that `adapt` has put round the chip."""
        return children_by_name(self).get("digital_corrections")

    def set_corrections(self, adaptation: Adaptation | None) -> None:
        children_by_name(self).pop("digital_corrections", None)
        if adaptation is not None:
            children_by_name(self)["digital_corrections"] = adaptation.train(self.training)

    def check_settings(self, hardware: H) -> None:
        """Raise `ValueError` if this layer cannot change to `hardware`. All layers are asked before any changes."""

    def configure(self, hardware: H) -> None:
        """Take new settings. Override it to rebuild whatever was derived from the old ones."""
        self.hardware = hardware

    @contextmanager
    def calibration(self) -> Iterator[None]:
        """Give the context that is open while `calibrate` runs its batches, in evaluation mode and without gradients.

        Gather statistics in `forward`, and set the ranges after the `yield`, which is reached only on success.
        """
        yield

    @contextmanager
    def calibrated_with(self, asked: Calibration) -> Iterator[None]:
        self.calibration_asked = asked
        try:
            with self.calibration():
                yield
        finally:
            del self.calibration_asked

    @property
    def calibration_options(self) -> tuple[str, ...]:
        """Those of "quantile" and "adc" that `calibration` follows. It finds them in `self.calibration_asked`."""
        return ()

    def read_input_range(self) -> float | None:
        """The input that full scale stands for, or None if it has no such fixed value now."""
        return None

    def write_input_range(self, value: float) -> None:
        """Set the input that full scale stands for. It is called only if `has_input_range` is not None."""
        raise GraphError(f'The range of "{display(self.name)}" cannot be set: {type(self).__name__} has no way to.')

    @property
    def takes_headroom(self) -> bool:
        """Whether each input is its own range, times the `headroom` of `self.digital_corrections`."""
        return False

    def describe_tiles(self, product: Product) -> str:
        """Say in a few words how the layer's matrix is cut into tiles, for `net.summary()`."""
        return ""

    def cost(self, use: LayerUse, technology: Technology) -> Estimate | None:
        """The energy and time of the `use` that `forward` has just made, and the layer's area. None is unknown.

        `use` has the `x`, `matrix` and `product` that `forward` got, and the number of input `vectors`.
        """
        return None

    def step_cost(self, use: StepUse, technology: Technology) -> Estimate | None:
        """What a training step adds to the `forward` estimate of `use`, for a chip that trains its own weights."""
        return None

    def summary_facts(self, product: Product) -> LayerFacts:
        known = "" if self.has_input_range is None else "set" if self.has_input_range else "unset"
        size = (
            "per vector"
            if self.takes_headroom
            else known
            if self.read_input_range() is None
            else f"{self.read_input_range():.3g}"
        )
        facts = LayerFacts(self.describe_tiles(product), size)
        return facts if self.digital_corrections is None else self.digital_corrections.added_to(facts, self, product)

    def program(self, seed: int, product: Product) -> None:
        """Become a new instance of the chip: the one that `seed` picks."""

    @property
    def ages(self) -> bool:
        """Whether the layer changes with time, so that `ann.hardware.drift` applies to it."""
        return False

    def check_age(self, seconds: float) -> None:
        """Raise `ValueError` if the model does not cover this age. All layers are asked before any changes."""

    def drift(self, seconds: float, product: Product) -> None:
        """Set the time since programming."""

    def weights_to_map(self, matrix: Tensor, product: Product) -> Tensor:
        """What `forward` makes of the weights before it maps them to devices."""
        return matrix

    def chip_points(self, product: Product) -> dict[str, ChipPoint]:
        """The points that `on_chip` can name. `forward` must take their tensors through `product.site`."""
        return {}

    @property
    def has_input_range(self) -> bool | None:
        """Whether training or `calibrate` has set its ranges, or None if it needs none."""
        return None

    @property
    def capture_obstacle(self) -> str | None:
        """What a CUDA graph would miss of its work, if anything."""
        return None if self.digital_corrections is None else "what adapt derives from its weights would not follow them"

    @property
    def takes_complex(self) -> bool:
        """Whether `forward` is right for complex weights, under the present settings."""
        return True

    def share_lost(self, product: Product) -> float:
        """The share of the non-zero weights that the chip rounds to zero. `convert` warns of a large one."""
        return 0.0

    def check_complex(self) -> None:
        if not self.takes_complex:
            raise GraphError(
                f'"{display(self.name)}" has complex weights, which this {type(self.hardware).__name__} cannot hold. '
                "Put it on an MZIMesh, write it as products with real weights, or leave it digital with skip=."
            )

    def made_once(self, name: str, make: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        """Call `make()`, which gives tensors that follow from the matrix and from noise alone, such as noisy weights.

        In training, all uses of the layer in one call of the network get the same noise under this `name`, and share
        one result for as long as the matrix stays the same. Do not write to it. In evaluation, each use makes its own.
        """
        host = current_host.get() if self.training else None
        return make() if host is None else host.made_once(name, make)

    def drawn_once(self, name: str, make: Callable[[], Tensor]) -> Tensor:
        """Like `made_once` for what depends on more than the matrix. Each use makes it again, with the same noise."""
        host = current_host.get() if self.training else None
        return make() if host is None else host.drawn_once(name, make)

    def weight_site(self, product: Product) -> Any:
        """The site of the point "weights", whose forward splices act once for each call in training."""
        site = product.site("weights")
        return site.once_per_call() if self.training else site

    def take_chip_state(self, state: ChipState, product: Product) -> None:
        """Catch up with what was done to the other layers before this one was built."""
        if (parameter := product.parameter) is not None and parameter.is_complex() and product.read().is_complex():
            self.check_complex()
        if self.name not in state.loaded:
            if state.seed is not None:
                self.program(state.seed, product)
            if state.age is not None and self.ages:
                self.check_age(state.age)
                self.drift(state.age, product)
        if state.calibration is not None:
            state.calibration.enter_context(self.calibrated_with(state.calibrating))

    def extra_repr(self) -> str:
        return repr(self.hardware)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Only an adapted layer has keys for its corrections, so a checkpoint says whether there are any."""
        own = f"{prefix}digital_corrections."
        given = {key.removeprefix(own): value for key, value in state.items() if key.startswith(own)}
        if given:
            self.set_corrections(Adaptation.shaped_like(given))
        elif self.digital_corrections is not None and self._is_loaded_from(state, prefix):
            self.set_corrections(None)
        super()._load_from_state_dict(state, prefix, *rest)

    def _is_loaded_from(self, state: dict[str, Any], prefix: str) -> bool:
        """With `strict=False`, a checkpoint may leave a whole layer out."""
        keys = [key for key in self.state_dict() if not key.startswith("digital_corrections.")]
        return not keys or any(prefix + key in state for key in keys)


class ProgrammedLayer(ChipLayer[H]):
    """A layer whose weights are written to one seeded instance of a chip.

    A subclass defines `realise`, takes all fixed randomness from `key`, and calls `programmed` in `forward`. The
    instance is a pure function of the seed, the age, the settings and the weights, so the `state_dict` holds only
    `seed`, `age` and a `fingerprint` of the weights. They are Python numbers here: reading them never waits for a GPU.

    Args:
        hardware: The chip's description, kept as `self.hardware`.
        product: The layer that it computes.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> class Mismatched(ann.hardware.ProgrammedLayer):
        ...     def realise(self, matrix, product):
        ...         return matrix * (1 + 0.02 * ann.kernels.normal(matrix.shape, self.key("gain")))
        ...     def forward(self, x, matrix, bias, product):
        ...         return product(x, ann.nn.straight_through(self.programmed(matrix, product), matrix), bias)
        >>> class Chip:
        ...     def build(self, product):
        ...         return Mismatched(self, product)
        >>> ann.hardware.program(ann.convert(model, Chip(), x), seed=3)
    """

    saved: ClassVar[dict[str, torch.dtype]] = {"seed": torch.int64, "age": torch.float64, "fingerprint": torch.int64}
    chip_row: ChipRow | None = None

    def __init__(self, hardware: H, product: Product) -> None:
        super().__init__(hardware, product)
        self.seed = 0
        self.age = self.earliest_age
        self.fingerprint = _UNPROGRAMMED
        self._cache: tuple[Imprint, Imprint, Any] | None = None  # of the trained weights, of the matrix, and the chip

    @property
    def earliest_age(self) -> float:
        """The age of a new chip, in seconds."""
        return 0.0

    @property
    def chip_instance(self) -> tuple[int, float | None]:
        """The seed, and the age unless the chip is new."""
        return self.seed, None if self.age == self.earliest_age else self.age

    @property
    def capture_obstacle(self) -> str | None:
        return "its chip's seed, age and programmed weights, and its work after each step, would stay as they are now"

    @property
    def needs_programming(self) -> bool:
        """Whether a call that does not use `programmed` misses the errors of this seed and age."""
        return self.ages

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (row := self._open_row()) is None:
            return super().__call__(*args, **kwargs)
        row.programmed.discard(self)
        result = super().__call__(*args, **kwargs)
        row.mismatches[self] = self._mismatch(row)
        return result

    def _open_row(self) -> ChipRow | None:
        return row if (row := self.chip_row) is not None and row.is_open else None

    def _mismatch(self, row: ChipRow) -> str | None:
        if self.training and self.needs_programming and self not in row.programmed:
            return "in training mode, which does not use the programmed devices. Call net.eval() before it measures"
        if self.seed != row.seed or (self.ages and self.age != self._starting_age()):
            return f"at seed {self.seed} and age {self.age}. Leave program and drift to evaluate_chips"
        return None

    def _starting_age(self) -> float:
        """That of a new chip, or of the row that `evaluate_chips` is measuring."""
        row = self._open_row()
        return self.earliest_age if row is None or row.age is None or not self.ages else row.age

    def take_chip_state(self, state: ChipState, product: Product) -> None:
        super().take_chip_state(state, product)
        self.chip_row = state.row

    def is_as_programmed(self, product: Product) -> bool | None:
        if not self.ages or self.fingerprint == _UNPROGRAMMED or transform_depth():
            return None
        return self.age != self.earliest_age and self.fingerprint == fingerprint_of(trained_weights(product))

    def key(self, stream: str) -> int:
        """A noise key that is fixed for this chip and layer, and the same on every rank and device."""
        return derive(derive(self.seed, stream_id(self.name)), stream_id(stream))

    def realise(self, matrix: Tensor, product: Product) -> Any:
        """What the chip holds at `self.age` when `matrix` is written to it, in any form. It runs without gradients."""
        raise NotImplementedError

    def programmed(self, matrix: Tensor, product: Product) -> Any:
        """The result of `realise`, kept for as long as it is valid.

        If the trained weights have changed, this is a new chip, at the earliest age. If only a `param` splice gives
        another `matrix`, or `evaluate_chips` is at work, it is the same devices at the same age, holding other values.
        """
        if (row := self._open_row()) is not None:
            row.programmed.add(self)
        return self._programmed(trained_weights(product), matrix.detach(), product)

    @on_plain_tensors(ONE_CHIP)
    def _programmed(self, trained: Tensor, matrix: Tensor, product: Product) -> Any:
        unspliced = _aliases(trained, matrix)
        if self._cache is None or not self._cache[0].matches(trained):
            if (fingerprint := fingerprint_of(trained)) != self.fingerprint:
                self.fingerprint, self.age = fingerprint, self.age if self._open_row() else self.earliest_age
        elif (self._cache[1] is self._cache[0] and unspliced) or self._cache[1].matches(matrix):
            return self._cache[2]
        self._cache = None  # before the next is made
        # What is kept must also serve a later call that wants gradients, or has no autocast.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(matrix.device.type, enabled=False):
            copy = Tensor.clone if self.digital_corrections is None else self.digital_corrections.lasting_copy
            of_trained = Imprint(trained, copy)
            of_matrix = of_trained if unspliced else Imprint(matrix, copy)
            own = matrix.clone() if of_matrix.copy is None else of_matrix.copy  # the chip may keep it
            self._cache = of_trained, of_matrix, self.realise(own, product)
        return self._cache[2]

    def program(self, seed: int, product: Product) -> None:
        self.seed, self.age, self._cache = seed, self.earliest_age, None
        self.fingerprint = fingerprint_of(trained_weights(product))

    def drift(self, seconds: float, product: Product) -> None:
        self.program(self.seed, product)
        self.age = seconds

    def configure(self, hardware: H) -> None:
        new = self.age == self.earliest_age
        super().configure(hardware)
        self._cache = None
        if new:
            self.age = self._starting_age()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, dtype in self.saved.items():
            destination[prefix + name] = torch.tensor(getattr(self, name), dtype=dtype, device="cpu")

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        instance, unexpected = (self.seed, self.age), rest[0]
        for name in self.saved:
            if prefix + name in state:
                setattr(self, name, state[prefix + name].item())
            elif strict:
                missing.append(prefix + name)
        if self._open_row():
            self.seed, self.age = instance
        self._cache = None
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)
        unexpected[:] = [key for key in unexpected if key not in {prefix + name for name in self.saved}]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": None}


def _aliases(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride(), a.dtype) == (b.data_ptr(), b.shape, b.stride(), b.dtype)
