"""What an experiment file may say, and the defaults for what it leaves out."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from analognn._requirements import Requirement, one_of, within
from analognn._wording import closest, suggest
from analognn.experiment import chips, tomlfile
from analognn.experiment.errors import ExperimentError
from analognn.experiment.names import DATA_SETS, MODELS
from analognn.experiment.recipe.choice import PULSED_LR, SETTINGS, Choice, Recipe, choose, needs_plain_sgd

# These say where and how closely a run is watched, not what it computes, so they may change when it resumes.
# The recipe's name only says how settings were chosen, and those are all written out.
_INCIDENTAL = ("data.dir", "training.device", "analysis", "evaluation.chips", "evaluation.ages", "training.recipe")
# A run's experiment.toml in format 1 has just these under [training]. It goes on with the recipe of its time.
_BEFORE_RECIPES = {"epochs", "batch_size", "optimizer", "lr", "momentum", "weight_decay", "schedule"}
_BEFORE_RECIPES |= {"hardware_aware", "device"}
NAMED_TABLES = ("data", "model", "hardware")


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @field_validator("*")
    @classmethod
    def _meet_requirements(cls, value: Any, info: ValidationInfo) -> Any:
        """pydantic has checked the type. The limits and choices are the rules in the field's annotation."""
        for rule in cls.model_fields[str(info.field_name)].metadata:
            if isinstance(rule, Requirement) and value is not None and not rule.holds(value):
                raise ValueError(f"should be {rule.wanted}")
        return value


class DataTable(_Table):
    name: str = Field(default="digits", min_length=1)
    dir: str | None = None
    size: Annotated[int | None, within(at_least=1, at_most=4096)] = None
    pixels: Annotated[str, one_of("auto", "unit", "signed")] = "auto"
    shift: Annotated[int, within(at_least=0, at_most=1024)] = 0
    flip: bool = False
    train_images: Annotated[int | None, within(at_least=2)] = None
    test_images: Annotated[int | None, within(at_least=1)] = None


class ModelTable(_Table):
    """Other keys go to the model's factory."""

    model_config = ConfigDict(extra="allow")
    name: str = "mlp"


class HardwareTable(_Table):
    """Other keys go to the hardware's description, which checks them."""

    model_config = ConfigDict(extra="allow")
    name: str = "signal-chain"
    only: list[str] | None = None
    skip: list[str] | None = None
    age: Annotated[float | None, within(at_least=0)] = None


class TrainingTable(_Table):
    epochs: Annotated[int, within(above=0)] = 10
    batch_size: Annotated[int, within(at_least=1)] = 128
    optimizer: Annotated[str, one_of("adam", "adamw", "sgd")] = "adam"
    lr: Annotated[float, within(above=0)] = 2e-3
    momentum: Annotated[float, within(at_least=0, below=1)] = 0.9
    weight_decay: Annotated[float, within(at_least=0)] = 0.0
    schedule: Annotated[str, one_of("cosine", "constant")] = "cosine"
    hardware_aware: bool = True
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    recipe: Annotated[str, one_of("auto", "fixed")] = "auto"
    start_from: str | None = Field(default=None, min_length=1)
    # `Recipe` has the defaults and the limits of these, and `resolve` fills them in.
    digital_epochs: int | None = None
    lr_factor: float | None = None
    warmup: float | None = None
    logit_scale: float | None = None
    soft_clamps: bool | None = None
    initial_rms: float | None = None
    distillation: float | None = None
    distillation_temperature: float | None = None


class EvaluationTable(_Table):
    chips: Annotated[int, within(at_least=0, at_most=10_000)] = 5
    ages: list[Annotated[float, Field(ge=0)]] | None = Field(default=None, min_length=1, max_length=1000)


class Experiment(_Table):
    seed: Annotated[int, within(at_least=0, below=2**63)] = 0
    analysis: bool = True
    data: DataTable = Field(default_factory=DataTable)
    model: ModelTable = Field(default_factory=ModelTable)
    hardware: HardwareTable = Field(default_factory=HardwareTable)
    training: TrainingTable = Field(default_factory=TrainingTable)
    evaluation: EvaluationTable = Field(default_factory=EvaluationTable)

    @model_validator(mode="after")
    def _fill_defaults(self) -> Self:
        usual: dict[str, Any] = {}
        if self.data.name == "digits":  # 1,438 images would give a dozen steps an epoch
            usual |= {"epochs": 30, "batch_size": 32}
        elif self.model.name != "mlp":
            usual |= {"batch_size": 64}
        is_pulsed = self.hardware.name == "pulsed" and self.training.hardware_aware
        if is_pulsed and "chips" not in self.evaluation.model_fields_set:  # the weights belong to their own devices
            self.evaluation.chips = 1
        if is_pulsed and (self.training.optimizer == "sgd" or "optimizer" not in self.training.model_fields_set):
            usual |= {"optimizer": "sgd", "momentum": 0.0, "lr": PULSED_LR}
        elif self.training.optimizer == "sgd":
            usual |= {"lr": 0.05}
        elif self.model.name in ("cnn9", "resnet18"):
            usual |= {"lr": 1e-3}
        for key in usual.keys() - self.training.model_fields_set:
            setattr(self.training, key, usual[key])
        return self

    def table(self) -> dict[str, Any]:
        """Plain values, which `resolve` takes back."""
        return self.model_dump(exclude_none=True)

    def recipe(self) -> Recipe:
        return Recipe(**{name: value for name in SETTINGS if (value := getattr(self.training, name)) is not None})

    def choices(self, *, may_raise_rate: bool = True) -> dict[str, Choice]:
        """What `recipe = "auto"` chooses for this hardware."""
        training = self.training
        if training.recipe != "auto" or not training.hardware_aware or self.hardware.name == "digital":
            return {}
        return choose(
            [chips.describe(self.hardware)],
            training.epochs,
            is_untrained=training.start_from is None,
            may_raise_rate=may_raise_rate and training.optimizer != "sgd",
        )

    def identity(self) -> dict[str, Any]:
        """The settings that decide the result, by dotted key."""
        return {key: value for key, value in tomlfile.flatten(self.table()).items() if key not in _INCIDENTAL}


def read(path: Path) -> dict[str, Any]:
    """The table in an experiment or sweep file. `data = "mnist"` is short for a table with only that name."""
    table = tomlfile.read(path)
    for key in NAMED_TABLES:
        if isinstance(table.get(key), str):
            table[key] = {"name": table[key]}
    return table


def anchor(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Make the paths absolute, taking relative ones from `folder`."""
    table = dict(table)
    for section, key in ("data", "dir"), ("data", "name"), ("training", "start_from"):
        text = table[section].get(key) if isinstance(table.get(section), Mapping) else None
        if not isinstance(text, str) or not text or (key == "name" and text in DATA_SETS):
            continue
        paths = [(folder / os.path.expanduser(form)).resolve() for form in (text, text.replace("\\", "/"))]
        if found := next(filter(Path.exists, paths), None if key == "name" else paths[1]):
            table = tomlfile.put(table, {f"{section}.{key}": str(found)})
    return table


def override(table: Mapping[str, Any], flags: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Apply flags, given by dotted key. Also returns the hardware settings that a change of hardware left behind."""
    table, dropped = dict(table), []
    given = tomlfile.flatten(anchor(tomlfile.put({}, flags), Path.cwd()))
    saved = tomlfile.flatten(table)
    if any(given.get(key, saved.get(key)) != saved.get(key) for key in ("hardware.name", "training.epochs")):
        table = _without_choices(table)
    hardware = table.get("hardware")
    if "hardware.name" in given and isinstance(hardware, Mapping):
        old, new = hardware.get("name", HardwareTable().name), given["hardware.name"]
        if old != new:
            kept = chips.portable_settings(str(old), new)
            dropped = [key for key in hardware if key != "name" and key not in kept]
            table["hardware"] = {key: value for key, value in hardware.items() if key in kept}
    return tomlfile.put(table, given), dropped


def resolve(table: Mapping[str, Any]) -> Experiment:
    """Check every setting, and write out every default, so that a later release's defaults cannot change the run."""
    try:
        experiment = Experiment.model_validate(table)
    except ValidationError as error:
        raise ExperimentError("\n".join(map(_explain, error.errors()[:10]))) from None
    for section in ("model", "hardware"):  # these pass other keys on, so pydantic does not see a misplaced one
        ours = section == "hardware" or experiment.model.name in MODELS
        for key in getattr(experiment, section).model_extra if ours else ():
            if key in (*TrainingTable.model_fields, "seed", "analysis") and key != "device":
                raise ExperimentError(f'The key "{section}.{key}" is unknown. {_nearest_key(key)}')
    given = table.get("training", {})
    if given.keys() == _BEFORE_RECIPES:
        experiment.training.recipe = "fixed"
    if experiment.training.recipe == "fixed":
        experiment.hardware = chips.with_fixed_recipe(experiment.hardware)
    experiment.hardware = chips.resolve(experiment.hardware)
    _write_out_recipe(experiment, given)
    _check_optimizer(experiment)
    if chips.ages_to_test(experiment.hardware, experiment.evaluation.ages) is None and experiment.evaluation.ages:
        raise ExperimentError(
            f'evaluation.ages has no effect, since nothing ages on this "{experiment.hardware.name}". '
            'Remove it, or name hardware such as "pcm".'
        )
    return experiment


def resolve_as_fixed(table: Mapping[str, Any]) -> Experiment:
    """What `table` meant before recipes were chosen. One that names its recipe means what it says."""
    try:
        return resolve({**table, "training": {"recipe": "fixed", **table.get("training", {})}})
    except ExperimentError:  # it relies on a choice, as distillation does on digital epochs
        return resolve(table)


def _without_choices(table: dict[str, Any]) -> dict[str, Any]:
    """A run's written-out table, less what was chosen for its hardware and epochs, so that it is chosen again."""
    training = table.get("training")
    if not isinstance(training, Mapping) or not SETTINGS.keys() <= training.keys():
        return table
    open_keys = {*SETTINGS, "lr"}
    try:
        bare = {**table, "training": {key: value for key, value in training.items() if key not in open_keys}}
        fresh = resolve(bare).training
    except ExperimentError:
        return table
    dropped = {key for key in open_keys if training.get(key) == getattr(fresh, key)}
    if "lr" not in dropped and training["lr_factor"] != 1:  # it would not be chosen again beside the user's own rate
        dropped.discard("lr_factor")
    return {**table, "training": {key: value for key, value in training.items() if key not in dropped}}


def _write_out_recipe(experiment: Experiment, given: Mapping[str, Any]) -> None:
    training = experiment.training
    chosen = {name: one.value for name, one in experiment.choices(may_raise_rate="lr" not in given).items()}
    for name, value in (SETTINGS | chosen).items():
        if getattr(training, name) is None:
            setattr(training, name, value)
    try:
        experiment.recipe().check_course(training.epochs, training.start_from is not None)
    except ValueError as error:
        raise ExperimentError(f"[training] {error}") from error


def _check_optimizer(experiment: Experiment) -> None:
    training, hardware = experiment.training, experiment.hardware
    if hardware.name == "pulsed" and training.hardware_aware and needs_plain_sgd(chip := chips.describe(hardware)):
        for key, plain in ("optimizer", "sgd"), ("momentum", 0), ("weight_decay", 0):
            if (value := getattr(training, key)) != plain:
                raise ExperimentError(
                    f"training.{key} = {value!r}: the pulses of {type(chip.update).__name__} cannot express that. "
                    f'Set it to {plain!r}, or set hardware.update = "MixedPrecision", which takes any optimiser.'
                )


def _explain(error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f'The key "{key}" is unknown. {_nearest_key(key)}'
    message = error["msg"].removeprefix("Input ").removeprefix("Value error, ")
    wanted = "should be a table" if error["type"] == "model_type" else message
    return f"{key} = {repr(error['input'])[:100]}: {wanted}."


def _nearest_key(key: str) -> str:
    """Looks in the key's own table, then in the others, since a right key often lands under the wrong heading."""
    section, _, leaf = key.rpartition(".")
    tables: dict[str, list[str]] = {"": list(Experiment.model_fields)}
    tables |= {name: list(type(value).model_fields) for name, value in Experiment() if isinstance(value, _Table)}
    tables["hardware"] += chips.all_settings()
    tables["model"] += ["activation", "hidden"]
    known = {name: f"{table}.{name}".lstrip(".") for table in [*tables, section] for name in tables[table]}
    known |= {"learning_rate": "training.lr", "optimiser": "training.optimizer", "dataset": "data"}
    if leaf == "grid":
        return "This is a sweep: run it with `analognn sweep`."
    if nearest := closest(leaf.replace("-", "_"), known):
        return f'Did you mean "{known[nearest[0]]}"?'
    return suggest(leaf, tables[section])
