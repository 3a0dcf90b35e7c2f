"""Running spliced modules, and the identities whose backward pass is something else."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analognn._torch_private import is_plain_eager
from analognn.graph.errors import GraphError, name_node
from analognn.graph.runtime.loss_scale import on_true_gradient
from analognn.graph.runtime.run_state import RunState
from analognn.kernels import Chain, fusible, stream_id
from analognn.kernels.runtime.sparse import SPARSE, dense, in_layout_of
from analognn.kernels.runtime.unfused import ComplexRefused

Named = list[tuple[str, nn.Module]]


class SplicedChain:
    """Spliced modules that run one after another, each on the stream of noise that its name picks.

    Inside a chip, its own effects come `before` and `after` them in the same kernel. Those draw from the chip's
    stream, so a splice never changes the chip's noise.
    """

    def __init__(
        self, named: Named, keeps_shape: bool, before: Sequence[nn.Module] = (), after: Sequence[nn.Module] = ()
    ) -> None:
        self.named, self.keeps_shape = named, keeps_shape
        self.names, self.modules = [name for name, _ in named], [module for _, module in named]
        self.fusible = all(map(fusible, self.modules))
        self._on_parameter = any(name.startswith("param(") for name in self.names)
        self.chain = Chain(*before, *self.modules, *after)
        streams = [stream_id(name.rpartition(" ")[0]) for name in self.names]
        self._streams = [*[None] * len(before), *streams, *[None] * len(after)]

    def __add__(self, other: SplicedChain) -> SplicedChain:
        return SplicedChain(self.named + other.named, self.keeps_shape or other.keeps_shape)

    def __call__(self, run: RunState, x: Tensor, **operands: Any) -> Tensor:
        sparse = _SparseGradient() if self._on_parameter and x.ndim == 2 and _has_backward() else None
        x = x if sparse is None else sparse.before(x)
        try:
            # Someone else's module may write to its input, which is a parameter or has other readers.
            y = self.chain.run(x if self.fusible else x.clone(), run.keys(self._streams), **operands)
        except ComplexRefused as error:
            raise GraphError(f"At {self.names[0].rpartition('[')[0]}, {error}") from None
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
        return y if sparse is None else sparse.after(y)

    def on_gradient(self, run: RunState, grad: Tensor) -> Tensor:
        return in_layout_of(grad, on_true_gradient(partial(self, run), dense(grad)))


def _has_backward() -> bool:
    return torch.is_grad_enabled() and is_plain_eager()


class _SparseGradient:
    """Takes a sparse embedding's gradient through the splices on its weight: dense inside, and sparse again after."""

    def __init__(self) -> None:
        self._arrived: list[Tensor] = []

    def after(self, y: Tensor) -> Tensor:
        return Tap.apply(self._enter, y) if y.requires_grad and y.layout not in SPARSE else y

    def before(self, x: Tensor) -> Tensor:
        return Tap.apply(self._leave, x) if x.requires_grad and x.layout not in SPARSE else x

    def _enter(self, grad: Tensor) -> list[Tensor]:
        self._arrived = [grad] if grad.is_sparse else []
        return [dense(grad)]

    def _leave(self, grad: Tensor) -> list[Tensor]:
        return [in_layout_of(self._arrived.pop(), grad) if self._arrived else grad]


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


def at_edge(kind: str, edge: Any, effects: SplicedChain | None) -> Callable[[RunState, Tensor], Tensor]:
    """What one action does to the tensor on `edge`, under autograd. `Attached.actions` gives their order."""
    if effects is not None:
        return effects if kind == "effect" else partial(_with_gradient_effects, effects)
    if kind == "probe":
        return lambda run, x: x if run.probe is None else run.probe(edge, x)
    return lambda run, x: x.detach()


def _with_gradient_effects(effects: SplicedChain, run: RunState, x: Tensor) -> Tensor:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    run = RunState(run.key, run.spec)  # the graph must not keep what belongs to the call
    return Tap.apply(lambda grad: [effects.on_gradient(run, grad)], x)
