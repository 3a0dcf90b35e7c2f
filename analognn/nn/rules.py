"""Ready-made rules for `Network.set_backward`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from analognn import graph


class IdentityRule(nn.Module):
    """A backward rule that hands the gradient back as it came: the straight-through estimator.

    Give it to `Network.set_backward` for a layer whose own derivative is zero or unknown. The layer's input and output
    must have the same shape, or the backward pass raises a `GraphError`. Its parameters keep their own gradient.

    Example:
        >>> x = torch.tensor([[-1.0, 2.0]], requires_grad=True)
        >>> net = ann.record(nn.Sequential(nn.ReLU()), x)
        >>> handle = net.set_backward(nn.ReLU, ann.nn.IdentityRule())
        >>> net(x).sum().backward()
        >>> x.grad.tolist()  # ReLU itself would give 0 for the first
        [[1.0, 1.0]]
    """

    is_linear = True

    def forward(self, grad: Tensor | tuple[Tensor, ...], call: graph.Call) -> Tensor | tuple[Tensor, ...]:
        return grad


class ForwardRule(nn.Module):
    """A backward rule that sends the gradient through the layer's own forward function.

    This models hardware that can only run forwards. The layer uses the weights that its forward pass used, and its
    result becomes the gradient of its input. So its input and output must have the same shape, or the backward pass
    raises an error. Its parameters keep their own gradient. Give the rule to `Network.set_backward`.

    Example:
        >>> x = torch.zeros(1, 2, requires_grad=True)
        >>> net = ann.record(nn.Sequential(nn.Tanh()), x)
        >>> handle = net.set_backward(nn.Tanh, ann.nn.ForwardRule())
        >>> net(x).sum().backward()
        >>> x.grad  # tanh of the gradient 1
        tensor([[0.7616, 0.7616]])
    """

    def forward(self, grad: Tensor | tuple[Tensor, ...], call: graph.Call) -> Any:
        return call.run(*(grad if isinstance(grad, tuple) else (grad,)))


class SurrogateRule(nn.Module):
    """A backward rule that differentiates `model` in a layer's place, at the values that the layer really used.

    This is physics-aware training (Wright, Onodera et al., Nature 601, 549, 2022). The forward pass stays the layer's
    own. Each parameter of the layer stands in for the model's parameter of the same name, and gets its gradient. Give
    the rule to `Network.set_backward`.

    Args:
        model: A differentiable module with the layer's inputs and outputs. The rule holds a frozen copy of it.
        params: Maps the names of the layer's parameters to those of the model's, if they differ. Those that it leaves
            out keep their own gradient.

    Raises:
        TypeError: `model` is not an `nn.Module`.
        GraphError: When the rule is set, the parameters cannot be paired. In the backward pass, the model's outputs
            have other shapes than the layer's, or no gradient.

    Example:
        >>> x = torch.zeros(1, 2, requires_grad=True)
        >>> net = ann.record(nn.Sequential(nn.ReLU()), x)
        >>> handle = net.set_backward(nn.ReLU, ann.nn.SurrogateRule(nn.Softplus()))
        >>> net(x).sum().backward()
        >>> x.grad.tolist()  # the slope of softplus at 0
        [[0.5, 0.5]]
    """

    is_linear = True

    def __init__(self, model: nn.Module, params: Mapping[str, str] | None = None) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"SurrogateRule takes an nn.Module, not {model!r}. Pass an instance, such as nn.Tanh().")
        self.model = copy.deepcopy(model).requires_grad_(False)
        self.params = None if params is None else dict(params)

    def on_attach(self, module: nn.Module) -> None:
        self._pairs(name for name, _ in module.named_parameters())

    def forward(self, grad: Tensor | tuple[Tensor, ...], call: graph.Call) -> graph.Gradients:
        pairs = self._pairs(call.params)
        count = len(call.inputs)

        def run(*values: Tensor) -> Any:
            params = dict(zip(pairs.values(), values[count:], strict=True))
            return torch.func.functional_call(self.model, params, values[:count])

        grads = pull_back(run, [*call.inputs, *(call.params[name] for name in pairs)], grad)
        return graph.Gradients(grads[:count], dict(zip(pairs, grads[count:], strict=True)))

    def _pairs(self, names: Iterable[str]) -> dict[str, str]:
        ours, theirs = list(names), [name for name, _ in self.model.named_parameters(remove_duplicate=False)]
        pairs = {name: name for name in ours} if self.params is None else self.params
        for name, twin in pairs.items():
            if name not in ours or twin not in theirs:
                raise graph.GraphError(
                    f"SurrogateRule cannot pair the layer's {name!r} with the model's {twin!r}. The layer has {ours} "
                    f"and the model has {theirs}. Pass params={{layer's name: model's name}}, or params={{}} to let "
                    "the layer's parameters keep their own gradient."
                )
        return pairs


def pull_back(function: Callable[..., Any], at: Sequence[Tensor], grad: Any) -> tuple[Tensor, ...]:
    """The gradient of each argument of `function`, given those of its results, where None stands for zeros."""
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in at]
        result = function(*(x.clone() for x in leaves))  # it may write in place
    results = (
        result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple | list) else [result]
    )
    outputs = [y for y in results if isinstance(y, Tensor) and y.is_floating_point()]
    grads = grad if isinstance(grad, tuple) else (grad,)
    if len(outputs) != len(grads) or any(
        g is not None and g.shape != y.shape for y, g in zip(outputs, grads, strict=True)
    ):
        raise graph.GraphError(
            f"The model returned shapes {[tuple(y.shape) for y in outputs]}, but the layer returned "
            f"{[None if g is None else tuple(g.shape) for g in grads]}. Give a model with the layer's outputs."
        )
    live = [(y, g) for y, g in zip(outputs, grads, strict=True) if g is not None and y.requires_grad]
    if not live:
        raise graph.GraphError("The model's output has no gradient. Give a model that torch can differentiate.")
    ys, gs = zip(*live, strict=True)
    return torch.autograd.grad(ys, leaves, gs, materialize_grads=True)
