"""The value and the gradient at each site, during one forward and one backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from analognn._torch_private import in_backward, version
from analognn._wording import nearest
from analognn.graph import GraphError, Network, Site
from analognn.graph.introspect import (
    Edge,
    EditList,
    ModelIndex,
    Observer,
    Tap,
    copy_tree,
    flatten,
    is_signal,
    planner_of,
    resolve,
)

LossFunction = Callable[[Any], Tensor]
_NEEDS_NO_GRADIENT = ("requires grad", "require grad", "not differentiable with respect to")


class Keeper:
    """Copies tensors, so that later writes cannot reach them. A tensor that is shown twice is copied once."""

    def __init__(self) -> None:
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}

    def __call__(self, x: Tensor) -> Tensor:
        x = x.detach()
        if x.layout != torch.strided or x.is_nested:
            return x.clone()
        key = x.data_ptr(), x.device, x.shape, x.stride(), x.dtype, version(x)
        if key not in self._copies:
            self._copies[key] = x, x.clone()  # `x` stays, or its address could be used again
        return self._copies[key][1]


@dataclass
class Reading:
    edge: Edge
    value: Tensor
    grad: Tensor | None = None


class Readings(dict[str, Reading]):
    """By the name of the site, such as "after(fc1)"."""

    def __init__(self, index: ModelIndex, edit_list: EditList) -> None:
        super().__init__()
        self._index, self._edit_list = index, edit_list
        self.names: dict[str, None] = {}  # also of the sites that were not read

    def value(self, site: Site | str) -> Any:
        return _one_or_all({name: reading.value for name, reading in self._matching(site).items()})

    def grad(self, site: Site | str) -> Any:
        return _one_or_all({name: reading.grad for name, reading in self._matching(site).items()})

    def _matching(self, site: Site | str) -> dict[str, Reading]:
        covers = matcher(site, self._index, self._edit_list)
        found = [reading for reading in self.values() if covers(reading.edge)]
        if not found:
            raise GraphError(f"{site!r} matches no tensor of this step. {nearest(str(site), self.names)}".strip())
        by_node = {reading.edge.node: reading for reading in found}
        return by_node if len(by_node) == len(found) else {reading.edge.name: reading for reading in found}


def matcher(site: Site | str, index: ModelIndex, edit_list: EditList) -> Callable[[Edge], bool]:
    """Text is the name of one site, or of a parameter."""
    if isinstance(site, str):
        return lambda edge: site == edge.name or (edge.kind == "param" and site == edge.node)
    resolved = resolve(site, index, [layer.name for layer in edit_list.layers()])
    for layer in edit_list.layers():
        layer.check_point(resolved)
    return resolved.covers


def _one_or_all(found: dict[str, Any]) -> Any:
    return next(iter(found.values())) if len(found) == 1 else found


class ProbedPass:
    """One call of a network, on copies of its arguments. No `.grad` is written."""

    def __init__(self, net: Network, wanted: Callable[[Edge], bool] = lambda edge: True) -> None:
        self._net, self._planner, self.wanted = net, planner_of(net), wanted
        self.keep = Keeper()
        self.readings = Readings(self._planner.current_index(), self._planner.edit_list)
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
        self.output: Any = None
        self._gradients: dict[int, Tensor | None] = {}

    def forward(
        self,
        args: Any,
        kwargs: dict[str, Any] | None,
        *,
        input_gradients: bool = False,
        observer: Observer | None = None,
    ) -> Any:
        """With `input_gradients`, every floating-point argument gets a gradient, if the model allows that."""
        self.arguments = copy_tree((args if type(args) is tuple else (args,), dict(kwargs or {})))
        for x in flatten(self.arguments)[0] if input_gradients else ():
            x.requires_grad_(is_signal(x.dtype))
        engine = self._net.engine if observer is None else "stepwise"
        try:
            self.output = self._planner.run(self.arguments[0], self.arguments[1], engine, self.probe, observer)
        except RuntimeError as error:
            # Such as `x.numpy()`. Recording meets it first, and leaves no mark.
            if not (input_gradients and any(words in str(error) for words in _NEEDS_NO_GRADIENT)):
                raise
            return self.forward(args, kwargs, observer=observer)
        return self.output

    def probe(self, edge: Edge, x: Tensor) -> Tensor:
        self.readings.names[edge.name] = None
        if not self.wanted(edge) or in_backward():
            return x
        self.readings[edge.name] = reading = Reading(edge, self.keep(x))
        if x.requires_grad and torch.is_grad_enabled():
            return Tap.apply(partial(self._arrived, reading), x)
        return x

    def _arrived(self, reading: Reading, grad: Tensor) -> list[Tensor]:
        reading.grad = self.keep(grad)
        return [grad]

    def backward(self, outputs: Sequence[Tensor], seeds: Sequence[Tensor] | None = None) -> None:
        leaves = [x for x in (*flatten(self.arguments)[0], *self._net.parameters()) if x.requires_grad]
        live = [i for i, y in enumerate(outputs) if y.requires_grad]
        if live and leaves:
            given = None if seeds is None else [seeds[i] for i in live]
            grads = torch.autograd.grad([outputs[i] for i in live], leaves, given, allow_unused=True)
            self._gradients = dict(zip(map(id, leaves), grads, strict=True))
        held = {one.name: one for one in self._planner.index.held}
        for reading in self.readings.values():
            if (
                reading.edge.kind == "param" and held[reading.edge.node].kind == "parameter"
            ):  # past the derivatives of its splices, as `.grad` would get it
                reading.grad = self.gradient(held[reading.edge.node].get())

    def gradient(self, leaf: Tensor) -> Tensor | None:
        """Of a parameter, or of one of `arguments`."""
        return self._gradients.get(id(leaf))

    def forget_gradients(self) -> None:
        self._gradients = {}

    def descend(self, loss_fn: LossFunction) -> float:
        """Run the backward pass of `loss_fn(output)`, and return the loss."""
        loss = loss_fn(self.output)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ValueError(f"loss_fn returned {got}. It must return a tensor of one number, as .mean() does.")
        self.backward([loss])
        return loss.item()


def checked_loss(loss_fn: LossFunction | None) -> LossFunction | None:
    if loss_fn is not None and not callable(loss_fn):
        raise TypeError(
            f"loss_fn is a {type(loss_fn).__name__}. Pass a function of the output before the arguments, "
            "or None for the forward pass alone."
        )
    return loss_fn
