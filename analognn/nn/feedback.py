"""Learning with fixed random feedback, for hardware that cannot run its weights backwards."""

from __future__ import annotations

import dataclasses
import glob
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from analognn import graph
from analognn.nn.rules import pull_back


def _random(shape: tuple[int, ...], width: int) -> Tensor:
    return (2 * torch.rand(shape, device="cpu") - 1) / math.sqrt(max(width, 1))


def _given(matrix: Tensor, shape: tuple[int, ...], what: str) -> Tensor:
    if not isinstance(matrix, Tensor) or matrix.shape != shape:
        got = f"shape {tuple(matrix.shape)}" if isinstance(matrix, Tensor) else f"a {type(matrix).__name__}"
        raise graph.GraphError(f"The feedback matrix for {what} must be a tensor of shape {shape}, not {got}.")
    return matrix.detach().clone()


class FeedbackAlignment(nn.Module):
    """A backward rule that sends the gradient back through a fixed matrix, and not through the layer's weight.

    It is for linear and convolution layers on hardware that cannot run its weights backwards. The layer's parameters
    keep their own gradient. Give the rule to `Network.set_backward`.

    Args:
        matrix: The feedback weights, with the shape of the layer's weight. With None, each layer draws its own,
            uniformly within ±1/√n, where n is the number of inputs to one output.

    Raises:
        GraphError: When the rule is set, the layer has no weight matrix, or `matrix` has another shape.

    Example:
        >>> x = torch.zeros(1, 3, requires_grad=True)
        >>> net = ann.record(nn.Sequential(nn.Linear(3, 2)), x)
        >>> handle = net.set_backward(nn.Linear, ann.nn.FeedbackAlignment(torch.ones(2, 3)))
        >>> net(x).sum().backward()
        >>> x.grad.tolist()
        [[2.0, 2.0, 2.0]]
    """

    is_linear = True

    matrix: Tensor | None

    def __init__(self, matrix: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix)

    def on_attach(self, module: nn.Module) -> None:
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is None or weight.dim() < 2:
            raise graph.GraphError(
                f'FeedbackAlignment needs a layer whose parameter "weight" is a matrix or a kernel, which this '
                f"{type(module).__name__} lacks. Select only linear and convolution layers, as with torch.nn.Linear."
            )
        shape = tuple(weight.shape)
        if self.matrix is None:
            self.matrix = _random(shape, math.prod(shape[1:]))
        self.matrix = _given(self.matrix, shape, f"this {type(module).__name__}").to(weight)

    def forward(self, grad: Tensor, call: graph.Call) -> Tensor | tuple[Tensor, ...]:
        if self.matrix is None:
            raise graph.GraphError("FeedbackAlignment is on no layer. Give set_backward a linear or convolution layer.")
        if type(call.module) is nn.Linear:
            return grad @ self.matrix.to(grad.dtype)
        # The layer's own forward knows its strides, groups and padding.
        swapped = dataclasses.replace(call, params={**call.params, "weight": self.matrix})
        return pull_back(swapped.run, call.inputs, grad)


class _Projection(nn.Module):
    """The error through a fixed matrix. The first `kept` axes, such as batch and time, are common to both ends."""

    matrix: Tensor

    def __init__(self, matrix: Tensor, kept: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix)
        self.kept, self.shape = kept, shape

    def forward(self, error: Tensor) -> Tensor:
        leading = error.shape[: self.kept]
        rows = error.reshape(*leading, math.prod(error.shape[self.kept :]))
        return (rows @ self.matrix.to(error.dtype).T).reshape(*leading, *self.shape)

    def extra_repr(self) -> str:
        return f"{self.matrix.shape[1]} -> {self.shape}"


class _Handles:
    """Several edits behind one handle."""

    def __init__(self, handles: list[Any], projections: list[Any]) -> None:
        self._handles, self._projections = handles, projections

    @property
    def modules(self) -> list[nn.Module]:
        return [module for handle in self._handles for module in handle.modules]

    def remove(self) -> None:
        for handle in reversed(self._handles):
            handle.remove()

    def set(self, **settings: Any) -> None:
        # Every route holds the same modules, so the first refuses whatever any would.
        for handle in self._projections:
            handle.set(**settings)


def direct_feedback_alignment(
    net: graph.Network,
    *effects: nn.Module,
    layers: Any = None,
    error: graph.Site | None = None,
    matrices: Mapping[str, Tensor] | None = None,
) -> _Handles:
    """Cut the gradient between layers, and send each the output's error through a fixed random matrix of its own.

    The error is the gradient of the loss at the last layer's output. The matrices have the distribution that TinyDFA
    uses.

    Args:
        net: The network to edit, from `ann.record` or `ann.convert`.
        *effects: Modules that follow each matrix, such as the noise of the feedback path.
        layers: Selects the layers, by default all with a weight matrix. Every one but the first has the gradient of its
            input replaced.
        error: The site that the error is read from. By default it is after the last layer, which so keeps its true
            gradient.
        matrices: Matrices to use in place of random ones, by the name of the layer whose input they feed. Each has the
            shape `[size of that input, size of the error]`.

    Returns:
        One handle for all the edits. Its `remove()` undoes them, and its `set(...)` changes the settings of the
        effects.

    Raises:
        TypeError: `net` is not a `Network`.
        GraphError: There are fewer than two layers, the error is not one tensor or cannot be projected onto a layer's
            input, or one of `matrices` has a wrong name or shape. The network is then left as it was.

    Example:
        >>> x = torch.randn(8, 4)
        >>> net = ann.record(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)), x)
        >>> handle = ann.nn.direct_feedback_alignment(net, ann.nn.GaussianNoise(0.01))
        >>> net(x).square().mean().backward()
        >>> handle.remove()
    """
    if not isinstance(net, graph.Network):
        raise TypeError(f"direct_feedback_alignment edits a Network, not a {type(net).__name__}. Use ann.record first.")
    paths = graph.matching_modules(net, _has_matrix if layers is None else layers)
    targets = [path for path in paths[1:] if not isinstance(net.source.get_submodule(path), nn.Embedding)]
    if not targets:
        raise graph.GraphError(f"Direct feedback alignment needs two layers or more, but found {paths}. Pass layers=.")
    matrices = matrices or {}
    if unknown := sorted(matrices.keys() - set(targets)):
        raise graph.GraphError(f"matrices names {unknown}, but the layers whose input gets feedback are {targets}.")
    error = graph.after(glob.escape(paths[-1])) if error is None else error
    sources = graph.site_shapes(net, error)
    if len(sources) != 1:
        raise graph.GraphError(f"The error must be one tensor, but {error} is {list(sources)}. Pass one as error=.")
    (source,) = sources.values()

    handles: list[Any] = []
    try:
        for path in targets:
            site = graph.before(glob.escape(path))
            projection = _projection(path, source, graph.site_shapes(net, site), matrices.get(path))
            like = next(net.parameters(), projection.matrix)
            handles.append(net.route(error, site, projection.to(like.device, like.dtype), *effects))
            handles.append(net.detach(site))
    except BaseException:
        _Handles(handles, []).remove()
        raise
    return _Handles(handles, handles[::2])


def _has_matrix(path: str, module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention) or parametrize.is_parametrized(module, "weight"):
        return True
    weight = getattr(module, "weight", None)
    return bool(path) and isinstance(weight, Tensor) and weight.dim() > 1 and not isinstance(module, nn.LayerNorm)


def _projection(path: str, error: torch.Size, targets: Mapping[str, torch.Size], matrix: Tensor | None) -> _Projection:
    target, *others = set(targets.values())
    # A sequence's error reaches each position on its own. Otherwise only the batch is common to both.
    kept = len(error) - 1 if len(error) > 1 and target[: len(error) - 1] == error[:-1] else min(len(error), 1)
    if len(error) == 1 and len(target) == 1:
        kept = 0  # no batch
    if others or target[:kept] != error[:kept]:
        shapes = {name: tuple(shape) for name, shape in targets.items()}
        raise graph.GraphError(
            f'An error of shape {tuple(error)} cannot be projected onto the input of "{path}": {shapes}. '
            "It must have one shape, with the same batch axis first. Leave that layer out of layers=."
        )
    shape = (math.prod(target[kept:]), math.prod(error[kept:]))
    matrix = _random(shape, shape[0]) if matrix is None else _given(matrix, shape, f'"{path}"')
    return _Projection(matrix, kept, tuple(target[kept:]))
