"""Running spliced modules, and the identities whose backward pass is something else."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from analognn.graph.errors import GraphError, name_node
from analognn.graph.runtime.run_state import RunState
from analognn.kernels import Chain, fusible, stream_id


class SplicedChain:
    """Modules that run one after another, each on its own stream of noise."""

    def __init__(self, names: Sequence[str], modules: Sequence[nn.Module], keeps_shape: bool) -> None:
        self.names, self.modules, self.keeps_shape = list(names), list(modules), keeps_shape
        self.fusible = all(map(fusible, modules))
        self.chain = Chain(*modules)
        self._streams = [stream_id(name.rpartition(" ")[0]) for name in names]

    @staticmethod
    def of(named: Sequence[tuple[str, nn.Module]], keeps_shape: bool) -> SplicedChain:
        return SplicedChain([name for name, _ in named], [module for _, module in named], keeps_shape)

    def __add__(self, other: SplicedChain) -> SplicedChain:
        return SplicedChain(
            self.names + other.names, self.modules + other.modules, self.keeps_shape or other.keeps_shape
        )

    def __call__(self, run: RunState, x: Tensor) -> Tensor:
        try:
            # Someone else's module may write to its input, which is a parameter or has other readers.
            y = self.chain.run(x if self.fusible else x.clone(), run.keys(self._streams))
        except Exception as error:
            name_node(error, ", ".join(self.names))
            raise
        if not isinstance(y, Tensor):
            raise GraphError(f'"{self.names[-1]}" returned a {type(y).__name__}. It must return one tensor.')
        if self.keeps_shape and y.shape != x.shape:
            raise GraphError(
                f'"{self.names[-1]}" turned shape {tuple(x.shape)} into {tuple(y.shape)}, where the shape must stay. '
                "To change a shape, use replace()."
            )
        return y


class Tap(torch.autograd.Function):
    """The identity on `x`. `backward(grad)` gives the gradients of `x` and of the `others`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(backward: Callable[[Tensor], Sequence[Tensor | None]], x: Tensor, *others: Tensor) -> Tensor:
        return x.detach()  # not `x` itself, which would come back as a view that nobody may write to

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.set_materialize_grads(False)
        ctx.function, ctx.count = inputs[0], len(inputs) - 1

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *([None] * ctx.count if grad is None else ctx.function(grad))


def with_gradient_effects(effects: SplicedChain, run: RunState, x: Tensor) -> Tensor:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    return Tap.apply(lambda grad: [effects(run, grad.to_dense() if grad.is_sparse else grad)], x)
