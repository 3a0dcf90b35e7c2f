"""Running a call of a network as the model's own code, with the edits applied as it goes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn

from analognn.graph.edit.coverage import report_digital_uses
from analognn.graph.edit.edit_list import EditList
from analognn.graph.engines.stepwise import as_one_node
from analognn.graph.lower.context import ProgramContext
from analognn.graph.lower.eager import EagerEditor
from analognn.graph.lower.eager_routes import EagerRoutes
from analognn.graph.lower.fsdp_hooks import hiding_fsdp
from analognn.graph.model.index import ModelIndex, other_tensors
from analognn.graph.model.pytree import flatten, unflatten
from analognn.graph.model.sharding import is_fsdp
from analognn.graph.recording.provenance import ARGUMENT
from analognn.graph.recording.trace import Frame, is_sealed
from analognn.graph.runtime.run_state import RunState
from analognn.graph.runtime.splices import Tap
from analognn.kernels import draws_noise


class OwnCode:
    """Serves every call of a model that has not earned replay. It needs no recording, so it fits any input.

    It adds the path of each module that it sees called to `has_run`.
    """

    def __init__(self, index: ModelIndex, edit_list: EditList, has_run: set[str]) -> None:
        self.context, self.has_run = ProgramContext(index, edit_list), has_run
        sealed = [inner for new in index.replacements.values() for inner in new.modules() if is_sealed(inner)]
        self.watched = list(dict.fromkeys([*index.modules.values(), *sealed]))
        self.parameters = [held for held in index.held if held.kind == "parameter"]
        self.sharded = list(filter(is_fsdp, self.watched))
        self._noisy = False

    def is_noisy(self) -> bool:
        self._noisy = self._noisy or any(draws_noise(added.module) for _, _, added in self.context.edit_list.added())
        return self._noisy

    def run(self, run: RunState, engine: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        routes = EagerRoutes(self.context)

        def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            editor = WholeEditor(self, run, routes)
            for tensor in flatten((args, kwargs))[0]:
                editor.origins[tensor] = ARGUMENT
            with editor.editing(), editor.splicing(self.context.spliced):
                result = self.context.index.model(*args, **kwargs)
                editor.note_signals((tensors := flatten(result))[0])
            final = _with_zero_gradients(routes.finish(run, tensors[0]), list(editor.unreached))
            return unflatten(tensors[1], final) if any(map(is_not, final, tensors[0])) else result

        def own_leaves() -> list[Tensor]:
            added = self.context.edit_list.added()
            return [*routes.anchors, *(parameter for _, _, one in added for parameter in one.module.parameters())]

        return (
            call(args, kwargs) if engine == "static" else as_one_node(call, args, kwargs, self.parameters, own_leaves)
        )


def _with_zero_gradients(results: Sequence[Tensor], parameters: list[Tensor]) -> Sequence[Tensor]:
    """DDP waits for the gradient of every trainable parameter."""
    if not parameters:
        return results
    tied = {
        id(y): Tap.apply(lambda grad: [grad, *map(torch.zeros_like, parameters)], y, *parameters)
        for y in results
        if y.requires_grad
    }
    return [tied.get(id(y), y) for y in results]


class WholeEditor(EagerEditor):
    """The editor round a whole call, of the model or of one of its methods."""

    def __init__(self, own_code: OwnCode, run: RunState, routes: EagerRoutes | None) -> None:
        super().__init__(own_code.context, run, TOP, {}, routes)
        self.own_code = own_code

    def grown(self) -> None:
        self.context.edit_list.follow_training_flags(self.index)

    def _next_frame(self, path: str, is_operation: bool = False) -> Frame:
        frame = super()._next_frame(path, is_operation)
        frame.parent = None if frame.parent is TOP and not is_operation else frame.parent
        return frame

    @contextmanager
    def editing(self) -> Iterator[None]:
        own_code, context = self.own_code, self.context
        self.stand_ins.note(own_code.parameters)
        try:
            with self.watching(own_code.watched), hiding_fsdp(own_code.sharded):
                yield
        finally:
            self.run.kept.clear()
        own_code.has_run.update(path for path in self.run.uses if isinstance(path, str))
        if context.converts:
            self._remember_cached_weights(own_code.watched)
            report_digital_uses(context.edit_list, context.index, self.digital.values())

    def _remember_cached_weights(self, modules: Sequence[nn.Module]) -> None:
        """A model may compute a weight in one call, and keep it in an attribute for the next."""
        for tensor in other_tensors(modules):
            if (origin := self.origin(tensor)).kind == "weight" and tensor.dim() > 1:
                self.context.cached_weights[tensor] = origin


TOP = Frame("", 0, None)  # stands for the caller
