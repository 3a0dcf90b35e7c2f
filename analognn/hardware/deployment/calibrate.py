"""Setting each layer's range from typical inputs, and checking what the chip then makes of the model."""

from __future__ import annotations

import numbers
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from analognn.graph.introspect import LayerCall, display, warn
from analognn.hardware.batches import call_with
from analognn.hardware.deployment import passes
from analognn.hardware.deployment.divergence import Divergence, Outputs
from analognn.hardware.deployment.padding import Padding
from analognn.hardware.layer import QUANTILE, Calibration
from analognn.hardware.targets import chip_layers, chip_names, conversions_of, evaluating, noticing_other_chips

# From here on a warning is given. The first is a perplexity that is about 1.35 times the digital one.
_FAR = {"KL divergence": 0.3, "relative error": 0.5}
_COMPARED = 2**22  # elements of an output, which are plenty for a warning


def calibrate(net: nn.Module, batches: Iterable[Any], *, quantile: float = QUANTILE, adc: bool = False) -> None:
    """Set each layer's input range from typical inputs.

    The network runs in evaluation mode, without gradients. If a batch fails, no range changes. A layer that no batch
    reaches gets no range, and warns when it runs. Afterwards the first batch runs once on the chip and once digitally,
    and a warning is given if the results are far apart. For a pretrained model, `adapt` does much more.

    Args:
        net: A converted network, or a module that contains one.
        batches: Each is a tensor, a tuple of arguments or a dict of keywords for `net`. Leave the labels out.
            A list, tuple or dict that is like the first argument of the example call is passed as that argument.
        quantile: The share of a crossbar's inputs that are to lie within its range. With 1, none is clipped.
        adc: Also fit each crossbar layer's `out_bound`, so that the same share of its sums lies within it. That is
            another chip, whose converters have a range that can be set for each layer.

    Raises:
        TypeError: `batches` is a single batch, or a batch does not fit the model's arguments.
        ValueError: There are no batches or no converted layers, `quantile` is not above 0 and at most 1, or no chip
            has a use for `quantile` or `adc`.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> ann.hardware.calibrate(net, [x])
    """
    first = set_ranges(net, batches, checked_calibration(quantile, adc))
    layers = (layer.module for layer in chip_layers(conversions_of(net, "calibrate")))
    if any(module.has_input_range or module.takes_headroom for module in layers):
        _warn_if_far(net, first)


def checked_calibration(quantile: float, adc: bool) -> Calibration:
    if isinstance(quantile, bool) or not isinstance(quantile, numbers.Real):
        raise TypeError(f"quantile is {quantile!r}. Give a number such as 0.999.")
    if not 0 < float(quantile) <= 1:
        raise ValueError(f"quantile is {quantile}. Give a share above 0 and at most 1, such as 0.999 for 99.9%.")
    if not isinstance(adc, bool):
        raise TypeError(f"adc is {adc!r}. Give True or False; configure(net, out_bound=...) sets a range by hand.")
    return Calibration(float(quantile), adc)


def set_ranges(net: nn.Module, batches: Iterable[Any], asked: Calibration | None = None) -> Any:
    """`calibrate` without its check, for a network that is about to be trained. Returns the first batch."""
    conversions, asked, first = conversions_of(net, "calibrate"), asked or Calibration(), list[Any]()
    known = {option for layer in chip_layers(conversions) for option in layer.module.calibration_options}
    for option, value in asked._asdict().items():
        if value != getattr(Calibration(), option) and option not in known and any(one.layers for one in conversions):
            raise ValueError(
                f"calibrate got {option}={value}, which has no effect on this {chip_names(conversions)}. Leave it out; "
                f"it is for a Crossbar{' with an out_bound' if option == 'adc' else ''}."
            )

    def use(batch: Any) -> None:
        first[:] = first or [batch]
        call_with(net, batch)

    with noticing_other_chips(conversions, "calibrate"), evaluating(net), passes.calibration(conversions, asked):
        passes.each_batch(batches, "calibrate", use)
    return first[0]


def _warn_if_far(net: nn.Module, batch: Any) -> None:
    whole, own = Divergence(), defaultdict[str, Divergence](Divergence)

    def compare(call: LayerCall, padding: Padding) -> Tensor:
        y = call.on_chip()
        actual, digital = (padding.vectors(one, call.product) for one in (y, call.digital()))
        # What all inputs share is no signal. Nor is what many outputs share, as a language model's logits do.
        common = digital.mean(0) if len(digital) > 1 else 0
        common = common + (digital - common).mean(1, keepdim=True) if digital.shape[1] >= 8 else common
        own[call.layer.name].add(Outputs([actual - common], False), Outputs([digital - common], False))
        return y

    digital = passes.run(net, batch, passes.digitally)(_COMPARED)
    whole.add(passes.run(net, batch, compare)(_COMPARED), digital)
    if whole.value is not None and whole.value > _FAR[digital.measure] and own:
        error, name = max((one.value or 0.0, name) for name, one in own.items())
        warn(
            f"On its chip, this network is far from the digital model: the {digital.measure} of its output on the "
            f'first batch is {whole.value:.3g}. The worst layer is "{display(name)}", which has an error of '
            f"{error:.0%} by itself. Call ann.hardware.adapt(net, batches), train for the chip, or leave that layer "
            "digital with skip=."
        )
