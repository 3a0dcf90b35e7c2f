"""One call of a module, or one loose operation, with the edits at its edges, while the model's own code runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from operator import is_not
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from analognn._torch_private import memory, version
from analognn.graph.errors import GraphError
from analognn.graph.lower.eager_edges import overwrite
from analognn.graph.lower.invoke import invoke, written_on_copies
from analognn.graph.model.pytree import flatten, is_signal, pass_changes_back, unflatten
from analognn.graph.model.sharding import is_sharded
from analognn.graph.model.weight_swap import HeldTensor, substituted
from analognn.graph.recording.trace import Frame
from analognn.graph.runtime.run_state import RunState

if TYPE_CHECKING:
    from analognn.graph.lower.eager import EagerEditor


def relative_parameters(module: nn.Module, held: Iterable[HeldTensor]) -> dict[str, HeldTensor]:
    """`held` by the names that `module` knows them by. Those outside it keep their full names."""
    paths = {id(inner): path for path, inner in module.named_modules()}
    named = {}
    for one in held:
        own = [f"{paths[id(owner)]}.{name}".lstrip(".") for owner, name in one.owners if id(owner) in paths]
        named[own[0] if own else f"/{one.name}"] = one
    return named


class EagerCall:
    """The edits give `function` other tensors than its caller passed, and give the caller others than it returned.

    The caller must notice nothing else. So what the function writes to a tensor, a list or a dict among its arguments
    is passed back to the caller's. `digital` is the module or the torch function itself, for a rule to call.
    """

    def __init__(
        self, editor: EagerEditor, frame: Frame, digital: Callable[..., Any], function: Callable[..., Any]
    ) -> None:
        self._editor, self._frame, self._digital, self._function = editor, frame, digital, function
        self._module = digital if isinstance(digital, nn.Module) else None
        self._held: dict[str, HeldTensor] = {}

    def __call__(self, args: Any, kwargs: Any, may_write: bool, is_leaf: bool) -> Any:
        """It writes to copies if it `may_write`, so that the edited result can take the input's place."""
        editor, frame = self._editor, self._frame
        self._arguments = args, kwargs
        self._given, self._spec = flatten(self._arguments)
        try:
            with editor.pause():
                self._entered = entered = editor.edges.entering(editor.run, frame, self._given)
                runner = editor.context.edit_list.rule_for(frame, self._module, entered[0].device if entered else None)
                protects = torch.is_grad_enabled()
                signals = [
                    at
                    for at, x in enumerate(entered)
                    if protects and is_signal(x.dtype) and editor.origin(x).kind != "weight"
                ]
                if runner is not None:  # it saves its inputs, which the model may go on to write to
                    editor.before_an_edit()
                    entered = written_on_copies(entered, signals)
                    if self._module is not None:
                        self._held = relative_parameters(
                            self._module, editor.index.held_under(self._module, "parameter")
                        )
                params = {name: one.get() for name, one in self._held.items()}
                if any(map(is_sharded, params.values())):
                    raise GraphError(
                        f'The rule of "{frame.name}" needs its parameters before FSDP has gathered them. Call '
                        "fully_shard on a block round that module, and not on it or inside it."
                    )
            outputs, spec = invoke(self._body, runner, editor.run, entered, params, signals if may_write else ())
            with editor.pause():
                plain = flatten(self._result)[0]
                final = self._leave(plain, outputs, is_leaf)
            return unflatten(spec, final) if any(map(is_not, final, plain)) else self._result
        finally:  # a backward rule keeps this object, which must not keep the rule's own graph
            for name in vars(self).keys() - {"_held", "_digital", "_spec"}:
                delattr(self, name)

    def _body(self, run: RunState | None, inputs: list[Tensor], params: Mapping[str, Tensor]) -> Any:
        swapped = [self._held[name] for name in params]
        if run is None:
            with substituted(swapped, params.values()):
                args, kwargs = unflatten(self._spec, [x.clone() for x in inputs])
                return self._digital(*args, **kwargs)
        editor = self._editor
        with editor.pause():
            self._used = used = [editor.edges.like(x, new) for x, new in zip(self._entered, inputs, strict=True)]
            versions, earlier = list(map(version, used)), len(editor.writes)
        is_rebuilt = any(map(is_not, used, self._given))
        args, kwargs = unflatten(self._spec, used) if is_rebuilt else self._arguments
        with editor.stand_ins.given(swapped, list(params.values())):
            self._result: Any = self._function(*args, **kwargs)
        with editor.pause():
            writes = editor.writes[earlier:]
            self._written = [
                at for at, x in enumerate(used) if version(x) != versions[at] or (writes and memory(x) in writes)
            ]
            if is_rebuilt:
                originals = dict(zip(map(id, used), self._given, strict=True))
                pass_changes_back(self._arguments, (args, kwargs), self._spec, originals)
        return self._result

    def _leave(self, plain: list[Tensor], outputs: list[Tensor], is_leaf: bool) -> list[Tensor]:
        """What the caller gets for the function's `plain` results, of which a rule has made `outputs`."""
        edges, given, used = self._editor.edges, self._given, self._used
        new = {id(y): y if z is y else edges.like(y, z.clone()) for y, z in zip(plain, outputs, strict=True)}
        if edges.follows_producers:  # a tensor that comes back as it went in must be told apart from itself
            untouched = (x for at, x in enumerate(used) if at not in self._written and x.layout is torch.strided)
            new |= {id(x): edges.like(x, x.view_as(x)) for x in untouched if new.get(id(x)) is x}
        final = edges.leaving(self._editor.run, self._frame, [new[id(y)] for y in plain], is_leaf)
        for at in {id(given[at]): at for at in self._written}.values():
            value = next((z for z, y in zip(final, plain, strict=True) if y is used[at]), used[at])
            if value is not given[at]:
                edges.like(value, overwrite(given[at], value))
                final = [given[at] if z is value else z for z in final]
        return final
