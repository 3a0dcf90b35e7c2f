"""A model whose parameters `fully_shard` has spread over several processes.

FSDP gathers a block's parameters just before its `forward`, so chips and splices see whole weights. What they add
themselves is small, and often has no dimension to be cut along. So every rank keeps all of that. Optimisers and
gradient clipping go wrong on a mixture of distributed and plain tensors, so between passes an added parameter is a
replicated `DTensor`. During a pass, a plain one with the same memory takes its place.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from analognn._torch_private import (
    active_ddp,
    after_this_backward_pass,
    fsdp_dtypes,
    memory,
    parameter_store,
    whole_group,
)
from analognn.graph.errors import GraphError, display
from analognn.graph.model.index import ModelIndex
from analognn.graph.model.pytree import flatten


class Replicas(NamedTuple):
    """The ranks that hold copies of a network's analog state. `DistributedDataParallel` has the same two names."""

    process_group: Any
    modules: Callable[[], Iterable[nn.Module]]


_replicas: ContextVar[Replicas | None] = ContextVar("replicas", default=None)
_dtypes = weakref.WeakKeyDictionary[nn.Module, torch.dtype | None]()  # to which FSDP casts each module's parameters


def active_replicas() -> Any:
    """Those of the call that is running, under DDP or FSDP, or else None."""
    return _replicas.get() or active_ddp()


def is_sharded(tensor: Any) -> bool:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return dtensor is not None and isinstance(tensor, dtensor)


def is_fsdp(module: object) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return kind is not None and isinstance(module, kind)


def gathered(parameter: Any, owner: Any) -> Tensor:
    """A parameter's whole values, as its module computes with them. If it is sharded, every rank must ask."""
    if not is_sharded(parameter):
        return parameter.detach()
    with torch.inference_mode(False):
        return parameter.detach().full_tensor().to(dtype=_dtypes.get(owner))


def change_whole(parameter: Any, changes: Iterable[Callable[[Tensor], None]]) -> None:
    """Let each of `changes` write to a sharded parameter's whole values. Every rank must do so."""
    from torch.distributed.tensor import distribute_tensor

    whole = parameter.detach().full_tensor()
    for change in changes:
        change(whole)
    parameter.copy_(distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None))


class Sharding:
    """What a network knows of how its model is sharded, and its care of the parameters that edits have added."""

    def __init__(self, index: ModelIndex, network: nn.Module | None) -> None:
        managed: dict[nn.Module, torch.dtype | None] = {}
        for unit, dtype in fsdp_dtypes().items():  # in the order in which they were sharded, so the inner ones first
            for module in unit.modules():
                managed.setdefault(index.model if module is network else module, dtype)
        _dtypes.update({module: managed[module] for module in index.modules.values() if module in managed})
        mesh = None
        for held in (held for held in index.held if is_sharded(held.real())):
            parameter: Any = held.real()
            # FSDP shards over the mesh's last dimension, and may replicate over one before it.
            if held.owners[0][0] not in managed or not all(one.is_replicate() for one in parameter.placements[:-1]):
                raise GraphError(
                    f'"{display(held.name)}" is split by tensor parallelism, which analognn does not support: a chip '
                    "needs a layer's whole matrix and input. Shard the model with fully_shard alone."
                )
            mesh = parameter.device_mesh if mesh is None or parameter.device_mesh.size() > mesh.size() else mesh
        assert mesh is not None
        self._mesh, self._group, self._model = mesh, whole_group(mesh), index.model
        self._pairs: dict[tuple[nn.Module, str], tuple[Any, nn.Parameter]] = {}  # distributed and plain, by their place
        self._passes, self._in_backward = 0, False  # how many are open, and whether a backward pass is among them
        self._agreed: list[object] = []  # the edits whose state the ranks have made alike

    def replicate(self, added: Iterable[nn.Module]) -> None:
        """Bring the modules that edits have added to the ranks' device, and their parameters into the mesh."""
        if self._passes:
            return
        from torch.distributed.tensor import DTensor, Replicate

        added = list(added)
        if any(one.is_meta for module in added for one in (*module.parameters(False), *module.buffers(False))):
            raise GraphError(
                "This network was converted on the meta device, so its ranges and seeds have no values. Build the "
                "model on the CPU, convert it there, and then call fully_shard, which moves each block to its GPU."
            )
        own, made = set(self._model.modules()), dict[Tensor, tuple[Any, nn.Parameter]]()
        device, shared, pairs = torch.device(self._mesh.device_type), set(self._model.parameters()), {}
        for module in (module for module in added if module not in own):
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
            for name, found in module.named_parameters(recurse=False, remove_duplicate=False):
                if found in shared:
                    continue
                if found not in made and (known := self._pairs.get((module, name))) and known[0] is found:
                    made[found] = known
                elif found not in made:
                    places = [Replicate()] * self._mesh.ndim
                    with torch.inference_mode(False):
                        local = _local(found).to(device)
                        spread = nn.Parameter(DTensor.from_local(local, self._mesh, places), found.requires_grad)
                        made[found] = found if is_sharded(found) else spread, nn.Parameter(local, found.requires_grad)
                    if found.is_floating_point():  # for a result in which no tensor can be found
                        made[found][1].requires_grad_().register_hook(self._begin_backward)
                pairs[module, name] = made[found]
                parameter_store(module)[name] = made[found][0]
        self._pairs = pairs

    def from_first_rank(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """The `values` that the first rank has given. Every rank must ask."""
        box = [{name: value.cpu() for name, value in values.items()}]
        distributed.broadcast_object_list(box, distributed.get_global_rank(self._group, 0), self._group)
        return box[0]

    def _agree(self, edit_list: Any) -> None:
        """A rank may have drawn its own seeds and weights for what it added. DDP also takes the first rank's."""
        own = {*self._model.parameters(), *self._model.buffers()}
        state = {
            f"{edit.text} {key} {number} {name}": _local(tensor)
            for edit in edit_list.edits
            if edit not in self._agreed
            for key, group in edit.added.items()
            for number, added in enumerate(group)
            for name, tensor in (*added.module.named_parameters(), *added.module.named_buffers())
            if tensor not in own
        }
        with torch.inference_mode(False):
            for name, value in self.from_first_rank(state).items():
                if name in state:
                    state[name].copy_(value)
        self._agreed = list(edit_list.edits)

    def run(self, call: Callable[[], Any], edit_list: Any) -> Any:
        """One call of the network. Its backward pass will average the gradients of the added parameters."""
        added = partial(added_modules, edit_list)
        self.replicate(added())
        if self._agreed != edit_list.edits:
            self._agree(edit_list)
        token = _replicas.set(Replicas(self._group, added))
        try:
            self._open()
            result = call()
        finally:
            self._close()
            _replicas.reset(token)
        self.replicate(added())  # those of a branch that ran for the first time
        for tensor in flatten(result)[0] if self._pairs else ():
            if tensor.requires_grad:
                tensor.register_hook(self._begin_backward)
        return result

    def _open(self) -> None:
        self._passes += 1
        for (module, name), (spread, plain) in self._pairs.items():
            if memory(local := _local(spread)) != memory(plain):  # it was cast or moved
                plain.data = local
            parameter_store(module)[name] = plain.requires_grad_(spread.requires_grad)

    def _close(self) -> None:
        self._passes -= 1
        for (module, name), (spread, _) in self._pairs.items() if not self._passes else ():
            parameter_store(module)[name] = spread

    def _begin_backward(self, _: Tensor) -> None:
        """Activation checkpointing runs parts of the call again."""
        if not self._in_backward:
            self._in_backward = True
            self._open()

            def finish() -> None:
                end()
                self._average()

            end = weakref.finalize(finish, self._end_backward)  # also if the pass fails
            after_this_backward_pass(finish)

    def _end_backward(self) -> None:
        self._in_backward = False
        self._close()

    @torch.no_grad()
    def _average(self) -> None:
        """In one exchange."""
        from torch.distributed.tensor import DTensor

        if not (pairs := {spread: plain for spread, plain in self._pairs.values() if spread.requires_grad}):
            return
        grads = [torch.zeros_like(plain) if plain.grad is None else plain.grad for plain in pairs.values()]
        joined = torch.cat([grad.flatten() for grad in grads])
        distributed.all_reduce(joined, group=self._group)
        parts = joined.div_(self._group.size()).split([grad.numel() for grad in grads])
        for (spread, plain), grad, part in zip(pairs.items(), grads, parts, strict=True):
            plain.grad, mean = (
                None,
                DTensor.from_local(grad.copy_(part.view(grad.shape)), self._mesh, spread.placements),
            )
            spread.grad = mean if spread.grad is None else spread.grad.add_(mean)


def _local(parameter: Any) -> Tensor:
    with torch.inference_mode(False):
        return parameter.detach().to_local() if is_sharded(parameter) else parameter.detach()


def added_modules(edit_list: Any) -> list[nn.Module]:
    return [module for _, _, added in edit_list.added() for module in added.module.modules()]


def through_root(network: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a part of the model as FSDP expects the network to be called, if that is what it has sharded."""
    if not is_fsdp(network):
        return function(*args, **kwargs)
    if "_call_part" not in vars(network):
        from torch.distributed.fsdp import register_fsdp_forward_method

        register_fsdp_forward_method(network, "_call_part")
    return network._call_part(function, *args, **kwargs)


def needs_whole_model(what: str) -> GraphError:
    return GraphError(
        f"{what} needs the whole model in one process, and this one is sharded. Convert and edit the model before "
        "calling fully_shard. To analyse it, load its checkpoint into a network that is not sharded."
    )
