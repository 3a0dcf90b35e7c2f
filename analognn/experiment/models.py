"""The built-in classifiers, and the user's own. None has an activation after its last layer."""

from __future__ import annotations

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from analognn._wording import suggest
from analognn.experiment.errors import ExperimentError
from analognn.experiment.plugins import import_callable

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "relu": nn.ReLU,
    "leaky-relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "identity": nn.Identity,
}


def build_model(name: str, shape: Sequence[int], classes: int = 10, **options: Any) -> nn.Module:
    """Make an untrained image classifier.

    Args:
        name: "mlp", "cnn", "cnn9", "resnet18", or "module:callable" for a function or class of your own.
        shape: The channels, height and width of one image, such as `data.shape`.
        classes: The number of classes.
        **options: Passed on to the model. All built-in ones but "resnet18" take `activation`, such as "relu" or the
            default "gelu". "mlp" also takes `hidden`, the widths of its hidden layers. Your own callable also gets
            `shape` and `classes`, if it has parameters with those names.

    Returns:
        An ordinary digital module. The built-in ones give one score for each class, with no softmax.

    Raises:
        ExperimentError: The name or an option is unknown or not valid, the images are too small for the model, or your
            callable cannot be imported or returns no module.

    Example:
        >>> model = ann.experiment.build_model("mlp", (1, 8, 8), classes=10, hidden=[32])
        >>> model(torch.zeros(5, 1, 8, 8)).shape
        torch.Size([5, 10])
    """
    if ":" not in name and name not in MODELS:
        raise ExperimentError(f'The model "{name}" is unknown. {suggest(name, MODELS)} Your own is module:callable.')
    factory = MODELS.get(name) or import_callable(name)
    signature = inspect.signature(factory)
    facts = {"shape": tuple(shape), "classes": classes}
    arguments = {key: value for key, value in facts.items() if key in signature.parameters} | options
    try:
        signature.bind(**arguments)
    except TypeError as error:
        known = [key for key in signature.parameters if key not in facts]
        unknown = next((key for key in options if key not in known), None)
        fix = suggest(unknown, known) if unknown else "Give it in the [model] table of an experiment file."
        raise ExperimentError(f'The model "{name}" cannot be built: {error}. {fix}') from error
    model = factory(**arguments)
    if not isinstance(model, nn.Module):
        raise ExperimentError(f'"{name}" returned {type(model).__name__}. It must return a torch.nn.Module.')
    return model


class _Stack:
    """Builds a Sequential whose layers are named by kind and count (`conv1`, `fc2`), and tracks the signal's shape."""

    def __init__(self, shape: Sequence[int], activation: str) -> None:
        if not isinstance(activation, str) or activation not in ACTIVATIONS:
            raise ExperimentError(f"activation={activation!r} is unknown. {suggest(str(activation), ACTIVATIONS)}")
        self.activation = ACTIVATIONS[activation]
        self.shape = list(shape)
        self.layers: OrderedDict[str, nn.Module] = OrderedDict()

    def add(self, kind: str, module: nn.Module) -> None:
        count = sum(name.startswith(kind) for name in self.layers)
        self.layers[f"{kind}{count + 1}"] = module

    def conv(self, channels: int, padding: int) -> None:
        self.add("conv", nn.Conv2d(self.shape[0], channels, 3, padding=padding))
        self.add("act", self.activation())
        self.shape = [channels, *(side + 2 * padding - 2 for side in self.shape[1:])]

    def pool(self) -> None:
        if min(self.shape[1:]) < 2:
            raise ExperimentError('The images are too small for this model. Use 8 x 8 pixels or more, or "mlp".')
        self.add("pool", nn.MaxPool2d(2))
        self.shape[1:] = [side // 2 for side in self.shape[1:]]

    def head(self, hidden: Sequence[int], classes: int, dropout: float = 0.0) -> nn.Sequential:
        self.layers["flatten"] = nn.Flatten()
        width = math.prod(self.shape)
        for size in hidden:
            self.add("fc", nn.Linear(width, size))
            self.add("act", self.activation())
            if dropout:
                self.add("drop", nn.Dropout(dropout))
            width = size
        self.add("fc", nn.Linear(width, classes))
        return nn.Sequential(self.layers)


def _mlp(shape: Sequence[int], classes: int, activation: str = "gelu", hidden: Sequence[int] = (256, 128)) -> nn.Module:
    if not isinstance(hidden, list | tuple) or not all(type(size) is int and size > 0 for size in hidden):
        raise ExperimentError(f"hidden={hidden!r} must list positive layer widths, such as [256, 128].")
    return _Stack(shape, activation).head(hidden, classes)


def _cnn(shape: Sequence[int], classes: int, activation: str = "gelu") -> nn.Module:
    stack = _Stack(shape, activation)
    padding = int(min(shape[1:]) < 12)  # nothing would be left of a smaller image
    stack.conv(32, padding)
    for _ in range(2):
        stack.conv(64, padding)
        stack.pool()
    return stack.head([256], classes)


def _cnn9(shape: Sequence[int], classes: int, activation: str = "gelu") -> nn.Module:
    """The large model of Shah and Youngblood (2023)."""
    stack = _Stack(shape, activation)
    for channels in (48, 96, 192):
        stack.conv(channels, 1)
        stack.conv(channels, int(min(shape[1:]) < 22))
        stack.pool()
        stack.add("drop", nn.Dropout(0.25))
    return stack.head([512, 256], classes, dropout=0.5)


def _resnet18(shape: Sequence[int], classes: int) -> nn.Module:
    from torchvision.models import resnet18

    model = resnet18(num_classes=classes)
    if min(shape[1:]) <= 64:  # the ImageNet stem would throw away fifteen sixteenths of a small image
        model.conv1, model.maxpool = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False), nn.Identity()
    elif shape[0] != 3:
        model.conv1 = nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False)
    return model


MODELS: dict[str, Callable[..., nn.Module]] = {"mlp": _mlp, "cnn": _cnn, "cnn9": _cnn9, "resnet18": _resnet18}
