"""The `nn.Module` that users hold: a source model, its edits, and an engine."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

import analognn
from analognn._display import shortened
from analognn._torch_private import FSDP_MARK, MODULE_INTERNALS, children_by_name, outside_compiler, share_state
from analognn.graph import apply_edits
from analognn.graph.edit.conversion import Conversion
from analognn.graph.edit.edit_list import EditList
from analognn.graph.edit.handle import Handle
from analognn.graph.edit.sites import Selector, Site
from analognn.graph.edit.state_keys import PREFIX, Children, fit_checkpoint, shared_keys
from analognn.graph.engines.planner import Planner
from analognn.graph.errors import GraphError, warn
from analognn.graph.model.child_view import through, view_of, without_views
from analognn.graph.recording.example_call import ExampleCall
from analognn.graph.runtime.loss_scale import watch_loss_scales
from analognn.graph.source_methods import with_edits
from analognn.graph.views import networkx_graphs
from analognn.graph.views.schedule import Schedule, schedule_of
from analognn.graph.views.summary import Summary, summarise

if TYPE_CHECKING:
    import networkx as nx

_ENGINES = ("static", "stepwise")
_PICKLE_FORMAT = 2
_ABSENT = object()


class Network(nn.Module):
    """A model that runs as an editable graph. Make one with `record`, `convert` or `from_graph`.

    It is an `nn.Module` that is called like its model, `source`. It shares its parameters, buffers and training flags
    with `source`, and never changes how `source` computes. What edits and chips add is in its `state_dict` under
    "analog.". Each edit returns a handle, with `remove()`, `set(**settings)` and the added `modules`.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.record(model, x)
        >>> handle = net.splice(ann.after("0"), ann.nn.GaussianNoise(0.1))
        >>> handle.remove()
        >>> torch.equal(net(x), model(x))
        True
    """

    source: nn.Module
    _planner: Planner
    _children: Children
    _engine: str

    def __init__(
        self, source: nn.Module, edit_list: EditList, example: ExampleCall | None, engine: str = "static"
    ) -> None:
        if PREFIX in children_by_name(source) or any(key.startswith(f"{PREFIX}.") for key in source.state_dict()):
            raise GraphError(f'The model has a part named "{PREFIX}", where edits keep their state. Rename that part.')
        super().__init__()
        watch_loss_scales()
        planner = Planner(source, edit_list, example)
        planner.network = weakref.ref(self)
        children = Children(source, edit_list, planner.follow_model)
        share_state(self, source, children)
        # With the source's signature, which trainers read to choose the arguments.
        forward = functools.partial(type(self).forward, self)
        forward.__signature__ = _signature(source)  # type: ignore[attr-defined]
        vars(self).update(source=source, _planner=planner, _children=children, _engine=engine, forward=forward)

    # `labels` is named because Hugging Face's Trainer looks for it on the class, and otherwise evaluates no loss.
    def forward(self, *args: Any, labels: Any = _ABSENT, **kwargs: Any) -> Any:
        if labels is not _ABSENT:
            kwargs["labels"] = labels
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise GraphError(
                "A Network cannot be traced or exported, as its noise would freeze. Export net.source for the "
                "digital model, or use ann.write_tensorboard(net, log_dir) to see the graph."
            )
        # The compiler may skip this frame and still enter those below it, so that it is loaded is all that counts.
        if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules:
            return _run_uncompiled(self, args, kwargs)
        return self._planner.run(args, kwargs, self._engine)

    @property
    def engine(self) -> str:
        """The engine that runs the network, which can be set at any time.

        "static" is the default and the faster one. "stepwise" runs each node on detached tensors, and walks the
        backward graph itself. The results are the same.
        """
        return self._engine

    @engine.setter
    def engine(self, name: str) -> None:
        if name not in _ENGINES:
            raise ValueError(f'There is no engine {name!r}. Choose "static" or "stepwise".')
        vars(self)["_engine"] = name

    @property
    def forward_graph(self) -> nx.MultiDiGraph[str]:
        """The forward pass on the recorded input, as a read-only networkx graph.

        Its nodes are calls of modules, torch operations, parameters and spliced effects.
        """
        return self._planner.example_plan().view(networkx_graphs.forward_graph)

    @property
    def backward_graph(self) -> nx.MultiDiGraph[str]:
        """The backward pass on the recorded input, as a read-only networkx graph.

        Its nodes are derivatives, backward rules, effects on gradients, sums of gradients, routes, and the places where
        a gradient stops.
        """
        return self._planner.example_plan().view(networkx_graphs.backward_graph)

    @property
    def schedule(self) -> Schedule:
        """The steps that the engine runs, and what is fused."""
        return schedule_of(self._planner.example_plan(), self._engine, self._planner.obstacle())

    def summary(self) -> Summary:
        """List each layer with its matrix, tiles and range, what is spliced round it, and what stayed digital, and why.

        Returns:
            The table as text. Its `analog_share` is the fraction of multiply-accumulates that are on chips.

        Example:
            >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
            >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
            >>> net.summary().analog_share
            1.0
        """
        return summarise(self._planner.example_plan(), self._planner.obstacle())

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        try:
            summary = self.summary()
        except Exception as error:  # a cell that ends in `net.eval()` has not asked for a summary, and must not fail
            return {"text/plain": shortened(f"{self!r}\n\nThere is no summary: {error}")}
        return {"text/plain": shortened(summary), "text/html": summary._repr_html_()}

    def splice(self, site: Site, *modules: nn.Module) -> Handle:
        """Insert modules on edges of the forward or the backward graph.

        Args:
            site: Where, such as `ann.after("fc1")`. Each match gets its own copy of the modules.
            *modules: Effects, or any modules from one tensor to one tensor. They run in this order.

        Returns:
            The edit's handle.

        Raises:
            GraphError: The site matches nothing, or cannot be reached.
            TypeError: No module is given, or something is not a module instance.

        Example:
            >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
            >>> net = ann.record(model, x)
            >>> len(net.splice(ann.before(nn.Linear), ann.nn.Clamp(), ann.precision.Quantize(4)).modules)
            4
        """
        return apply_edits.splice(self._planner, site, modules)

    def detach(self, site: Site) -> Handle:
        """Pass the value at a site on, and drop the gradient that its consumers send back.

        Args:
            site: Where the gradient stops.

        Returns:
            The edit's handle.

        Raises:
            GraphError: The site matches nothing, or cannot be reached.

        Example:
            >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
            >>> net = ann.record(model, x)
            >>> handle = net.detach(ann.before("2"))
        """
        return apply_edits.detach(self._planner, site)

    def set_backward(self, selector: Selector, rule: Callable[..., Any]) -> Handle:
        """Give nodes a backward rule in place of their derivative.

        Args:
            selector: The modules, as for `ann.before`.
            rule: A function or module `rule(grad, call)` that returns the gradient of the input, or `ann.Gradients`.
                `call` has the node's `inputs`, `output`, `params` and `module`, and `run` for its forward function.

        Returns:
            The edit's handle.

        Raises:
            GraphError: The selector matches nothing.
            TypeError: The rule cannot be called.

        Example:
            >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
            >>> net = ann.record(model, x)
            >>> handle = net.set_backward(nn.ReLU, lambda grad, call: grad)
        """
        return apply_edits.set_backward(self._planner, selector, rule)

    def route(self, source: Site, target: Site, *modules: nn.Module) -> Handle:
        """Add an edge to the backward graph.

        Args:
            source: The site of one tensor, whose gradient is read.
            target: The site at each of whose matches that gradient is added.
            *modules: What it passes through on the way. They must give it the target's shape.

        Returns:
            The edit's handle.

        Raises:
            GraphError: A site matches nothing or is inside a chip, the shapes differ, or there would be a cycle.

        Example:
            >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
            >>> net = ann.record(model, x)
            >>> handle = net.route(ann.after("2"), ann.after("0"), nn.Linear(2, 8))
        """
        return apply_edits.route(self._planner, source, target, modules)

    def replace(self, selector: Selector, factory: Callable[[nn.Module], nn.Module]) -> Handle:
        """Run other modules in the place of some. The source keeps its own.

        Args:
            selector: The modules, as for `ann.before`.
            factory: A function from the old module to the new one.

        Returns:
            The edit's handle.

        Raises:
            GraphError: The selector matches no module, or the factory returns none.
            TypeError: `factory` is a module, or cannot be called.

        Example:
            >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
            >>> net = ann.record(model, x)
            >>> handle = net.replace(nn.ReLU, lambda module: nn.Tanh())
        """
        return apply_edits.replace(self._planner, selector, factory)

    def reset_recordings(self) -> None:
        """Forget all recordings, and look at the model afresh. This is never needed for a right result.

        Example:
            >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
            >>> net = ann.record(model, x)
            >>> net.reset_recordings()
        """
        with self._planner.lock:
            self._planner.learned.clear()
            self._planner.reset()

    # What follows makes the network stand in for its source.

    @property
    def training(self) -> bool:
        """Whether the network is in training mode. It shares this flag with `source`."""
        return self.source.training

    @training.setter
    def training(self, mode: bool) -> None:
        if "source" in vars(self):  # not while `nn.Module.__init__` sets its default
            self.source.training = mode
            self._planner.doubt_training_flags()

    def train(self, mode: bool = True) -> Self:
        self.source.train(mode)
        self._planner.doubt_training_flags()
        self._planner.follow_training_flags()
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self.source.apply(fn)
        self._children.tree.apply(fn)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        templates = [template for edit in self._planner.edit_list.edits for template in edit.templates]
        for module in (self.source, self._children.tree, *templates):
            module._apply(fn)
        return self

    def _replicate_for_data_parallel(self) -> Self:
        raise GraphError(
            "nn.DataParallel cannot replicate a Network. Hugging Face's Trainer uses it when one process sees several "
            "GPUs. To use them all, start the script with `torchrun --nproc-per-node=gpu`, which gives "
            "DistributedDataParallel. To use one, set CUDA_VISIBLE_DEVICES=0."
        )

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with self._planner.lock:  # TorchScript holds its stand-ins while it runs
            held = [one for one in self._planner.current_index().held if one.kind == "parameter"]
            state, tree = self.source.state_dict(*args, **kwargs), self._children.tree
        if children_by_name(tree):
            prefix = f"{kwargs.get('prefix', '')}{PREFIX}."
            tree.state_dict(destination=state, prefix=prefix, keep_vars=kwargs.get("keep_vars", False))
            for key in shared_keys(tree, self.source):
                del state[prefix + key]
        if not kwargs.get("keep_vars"):
            # safetensors, which trainers save with, refuses a tensor that is there under two names.
            for key in (kwargs.get("prefix", "") + name for one in held for name in one.names[1:]):
                if isinstance(state.get(key), Tensor):
                    state[key] = state[key].clone()
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        own, planner = f"{prefix}{PREFIX}.", self._planner
        given = {key.removeprefix(own): value for key, value in state.items() if key.startswith(own)}
        if planner.current_index() and planner.sharding is not None:
            # Torch hands the other ranks only parameters and buffers, which a chip's seed and age are not.
            plain = {key: value for key, value in given.items() if type(value) is Tensor}
            given = planner.sharding.from_first_rank(plain) | given
            state.update({own + key: value for key, value in given.items()})
        with planner.lock:
            initial, absent = fit_checkpoint(planner.edit_list, planner.current_index(), given)
        tree = self._children.tree
        # torch goes on to the children with this same dict, which is its own copy.
        analog = {key: state.pop(own + key) for key in given} if children_by_name(tree) else {}
        self.source._load_from_state_dict(state, prefix, *rest)
        names = {id(value): prefix + key for key, value in self.source.state_dict(keep_vars=True).items()}
        state.update({own + key: value for key, value in (initial | analog).items()})

        def loaded(*_: object) -> None:
            hook.remove()
            for conversion in planner.edit_list.of(Conversion):
                conversion.state.calibrated = False  # the ranges are the checkpoint's now
                conversion.follow_layers(absent)
                conversion.expect_ranges()

        hook = tree.register_load_state_dict_post_hook(loaded)
        for key, value in shared_keys(tree, self.source).items():
            state[own + key] = state.get(names.get(id(value), ""), value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "source" not in vars(self):
            raise AttributeError(name)
        if hasattr(type(self), name):  # a property of ours failed; let it fail again, with its own message
            return object.__getattribute__(self, name)
        if name == PREFIX:
            return self._children.tree
        value = getattr(self.source, name)
        if name == "save_pretrained" and self._planner.edit_list.edits:
            return functools.wraps(value)(functools.partial(_save_pretrained, self))
        return through(self, value, name) if self._planner.edit_list.edits else value

    def _with_edits(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        return with_edits(self._planner, function, name, self._viewed)

    def _call_part(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For FSDP to wrap, as it does `forward`."""
        return function(*args, **kwargs)

    def _viewed(self, value: Any) -> Any:
        return view_of(self, value) if self._planner.edit_list.edits else value

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        return ((name, child if name == PREFIX else self._viewed(child)) for name, child in super().named_children())

    def __getitem__(self, key: Any) -> Any:
        return self._viewed(self.source[key])  # type: ignore[index]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.source[key] = without_views(value)  # type: ignore[operator]

    def __delitem__(self, key: Any) -> None:
        del self.source[key]  # type: ignore[operator]

    def __iter__(self) -> Iterator[Any]:
        return map(self._viewed, self.source)  # type: ignore[call-overload]

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "source":
            raise AttributeError("A network's source is fixed. Call record() on the other model.")
        if name in vars(self) or name in MODULE_INTERNALS or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        elif hasattr(self.source, name) or isinstance(value, nn.Module | nn.Parameter):
            setattr(self.source, name, without_views(value))
        else:
            object.__setattr__(self, name, value)
        if name == FSDP_MARK:  # in a call, the parameters would look whole
            self._planner.current_index()

    def __getstate__(self) -> dict[str, Any]:
        # Recordings hold functions that cannot be pickled, and are only a cache.
        self._planner.follow_model()
        rebuilt = {"_planner", "_children", "_modules", "forward", "_compiled_call_impl"}
        state = {name: value for name, value in vars(self).items() if name not in rebuilt}
        return state | {"format": _PICKLE_FORMAT, "editing": self._planner.edit_list, "example": self._planner.example}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (found := state.pop("format")) > _PICKLE_FORMAT:
            raise GraphError(f"This network was pickled in format {found}, by a newer analognn. Upgrade analognn.")
        Network.__init__(self, state["source"], state.pop("editing"), state.pop("example"))
        vars(self).update(state)


def _save_pretrained(net: Network, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    """Hugging Face's method knows only the digital model. The network goes first, so that an upload includes it."""
    if args[0] if args and isinstance(args[0], bool) else kwargs.get("is_main_process", True):
        try:
            analognn.save(net, save_directory)
        except GraphError as error:
            message = f"save_pretrained writes only the digital model, without its chips and edits: {error}"
            if (earlier := Path(save_directory, "analognn.json")).exists():  # it would bring older weights back
                message += f" The index of the earlier save is now {earlier.replace(earlier.with_suffix('.earlier'))}."
            warn(message)
    return net.source.save_pretrained(save_directory, *args, **kwargs)  # type: ignore[operator]


def _signature(source: nn.Module) -> inspect.Signature | None:
    try:
        signature = inspect.signature(source.forward)
    except (TypeError, ValueError):  # compiled code has none
        return None
    # peft's plain wrapper passes everything on. Trainers look inside one, but cannot tell that a network holds it.
    if list(signature.parameters) == ["args", "kwargs"] and hasattr(type(source), "get_base_model"):
        return _signature(source.get_base_model())  # type: ignore[operator]
    return signature


@outside_compiler
def _run_uncompiled(net: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return net._planner.run(args, kwargs, net._engine)


def planner_of(net: Network) -> Planner:
    """The way in for the package's own analyses."""
    if not isinstance(net, Network):
        raise TypeError(f"Expected a Network, not a {type(net).__name__}. Make one with record() or convert().")
    return net._planner
