"""How a crossbar applies an input to its rows."""

from __future__ import annotations

from torch import Tensor, nn

from analognn.hardware.crossbar.part import Part
from analognn.precision import Quantize


class InputCoding(Part):
    """Rounds an input in a DAC, and applies it to the array in one pass.

    It is a part of a crossbar. To change it, subclass it, and return that from `Crossbar.build_coding`.

    Args:
        chip: The `Crossbar` whose settings it follows, as `self.chip`.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> class Mine(ann.hardware.InputCoding):
        ...     def passes(self, x, limit):  # each sign on its own
        ...         return [(x.relu(), limit), (x - x.relu(), limit)]
        >>> class Chip(ann.hardware.Crossbar):
        ...     def build_coding(self):
        ...         return Mine(self)
        >>> y = ann.convert(model, Chip(), x)(x)
    """

    def effects(self) -> list[nn.Module]:
        """What happens to an input after it was divided by its range."""
        return [] if self.chip.dac_bits is None else [Quantize(self.chip.dac_bits)]

    def passes(self, x: Tensor, limit: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The drives that add up to the DAC's output `x`, each with the value that its full scale stands for.

        All are in the model's units. Each pass is read out on its own, and the results are added digitally.
        """
        return [(x, limit)]
