"""The settings of a recipe, and the values that suit each chip. None of them changes the chip that is tested."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from analognn.hardware import Crossbar, Description, MixedPrecision, PulsedCrossbar, SignalChain, setting
from analognn.hardware.signal_chain.fixed_range import fixed_range

# The constants were chosen on images held out from the training sets of MNIST, a cluttered copy, and CIFAR-10.
_DIGITAL_EPOCHS, _DIGITAL_SHARE = 3, 0.6  # both are upper limits
_LOGIT_SCALE = 3.0
_WARMUP = 0.2
_ERROR_PER_RATE = 0.025  # the error of a weight for which the plain learning rate is enough
_FASTEST = 16.0
PULSED_LR = 0.2  # of plain SGD on a pulsed crossbar


@dataclass(frozen=True)
class Recipe(Description):
    """The defaults do nothing. The first `digital_epochs` are plain training, and all else acts in the epochs after."""

    digital_epochs: int = setting(0, at_least=0)
    lr_factor: float = setting(1.0, above=0)
    warmup: float = setting(0.0, at_least=0, at_most=1)
    logit_scale: float = setting(1.0, above=0)
    soft_clamps: bool = False
    initial_rms: float = setting(0.0, at_least=0)
    distillation: float = setting(0.0, at_least=0, at_most=1)
    distillation_temperature: float = setting(2.0, above=0)

    def check_course(self, epochs: int, has_start: bool) -> None:
        if self.digital_epochs >= epochs:
            raise ValueError(
                f"digital_epochs = {self.digital_epochs} leaves none of the {epochs} epochs for the chip, since it "
                "counts towards them. Lower it, or raise epochs."
            )
        if self.distillation and not (has_start or self.digital_epochs):
            raise ValueError(
                f"distillation = {self.distillation} needs digital weights to learn from. "
                "Give start_from or digital_epochs."
            )


SETTINGS = {field.name: field.default for field in dataclasses.fields(Recipe)}


class Choice(NamedTuple):
    value: Any
    reason: str


def choose(chips: Sequence[object], epochs: int, *, is_untrained: bool, may_raise_rate: bool) -> dict[str, Choice]:
    """What suits a network on these chips, by setting. The rate is left alone if the user gave one, and for SGD."""
    limits = [fixed_range(chip) for chip in chips]
    chosen = {}
    digital = min(_DIGITAL_EPOCHS, int(_DIGITAL_SHARE * epochs))
    if is_untrained and digital > 0 and chips and all(map(_suits_digital_weights, chips)):
        chosen["digital_epochs"] = Choice(digital, "a network learns its first features faster without the chip")
    if any(limit.bounds_outputs for limit in limits):
        chosen["logit_scale"] = Choice(_LOGIT_SCALE, "the chip bounds the logits to ±1, which puts a floor on the loss")
    if any(limit.clamps_outputs for limit in limits):
        chosen["soft_clamps"] = Choice(True, "an output that is clamped would get no gradient")
    if any(limit.clamps_outputs and limit.bounds_outputs for limit in limits):
        chosen["warmup"] = Choice(_WARMUP, "large first steps would push all outputs into the clamp")
    if half_step := max((limit.half_step for limit in limits), default=0.0):
        chosen["initial_rms"] = Choice(half_step, "smaller weights round to zero, so they are raised if at chance")
    error = max((limit.weight_error for limit in limits), default=0.0)
    if error and may_raise_rate and "soft_clamps" in chosen:
        factor = min(max(float(round(error / _ERROR_PER_RATE)), 2.0), _FASTEST)
        chosen["lr_factor"] = Choice(factor, f"the weights must grow well beyond their error of {error:.2g}")
    return chosen


def needs_plain_sgd(chip: object) -> bool:
    return isinstance(chip, PulsedCrossbar) and not isinstance(chip.update, MixedPrecision)


def _suits_digital_weights(chip: object) -> bool:
    """Whether it scales itself to weights of any size, and does not cut them. A chip with no flaws needs no help."""
    if type(chip) is Crossbar:
        return chip != Crossbar.ideal() and not isinstance(chip.clip_sigma, float)
    return type(chip) is SignalChain and chip.autorange


def stated(recipe: Recipe, chosen: Mapping[str, Choice]) -> dict[str, dict[str, Any]]:
    """Each setting that does something or goes against the choice, with its value and the reason for it."""
    found = {}
    for name, value in vars(recipe).items():
        if (ours := chosen.get(name)) is not None:
            reason = ours.reason if ours.value == value else f"as given, in place of {str(ours.value).lower()}"
            found[name] = {"value": value, "reason": reason}
        elif value != SETTINGS[name]:
            found[name] = {"value": value, "reason": "as given"}
    return found


def in_words(settings: Mapping[str, Mapping[str, Any]]) -> str:
    lines = (f"  {name} = {str(entry['value']).lower()}: {entry['reason']}" for name, entry in settings.items())
    return "\n".join(["Recipe:", *lines])
