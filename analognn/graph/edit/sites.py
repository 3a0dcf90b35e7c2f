"""Selectors and sites: how users name modules and edges."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from torch import nn

from analognn._wording import nearest
from analognn.graph.errors import GraphError, display
from analognn.graph.model.index import ModelIndex, within
from analognn.graph.recording.trace import Frame

OneSelector = str | type[nn.Module] | Callable[[str, nn.Module], bool]
Selector = OneSelector | Sequence[OneSelector]
ON_CHIP = "<chip>"  # stands for a path where edits are looked up by path


@dataclass(frozen=True)
class Site:
    """A name for places where tensors pass.

    Make one with `before`, `after`, `between`, `param`, `on_chip` or `ann.grad`. It belongs to no network, so one site
    can be used with several.
    """

    kind: str
    selectors: tuple[Selector, ...]
    backward: bool = False
    point: str = ""  # for `on_chip`

    def __repr__(self) -> str:
        arguments = (*self.selectors, self.point) if self.point else self.selectors
        text = f"{self.kind}({', '.join(map(show, arguments))})"
        return f"grad({text})" if self.backward else text


def before(selector: Selector) -> Site:
    """Name the floating-point tensors that enter each call of the selected modules.

    Args:
        selector: A path such as "fc1", a glob such as "layer*.conv1", a class such as `nn.Linear`, a function of
            `(path, module)`, or a list of those. "relu#2" is a module's second call.

    Returns:
        A site, for a network's edits and for the analyses.

    Raises:
        TypeError: `selector` is none of those.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.record(model, x)
        >>> handle = net.splice(ann.before(nn.Linear), ann.nn.Clamp())
    """
    return Site("before", (_checked(selector),))


def after(selector: Selector) -> Site:
    """Name the floating-point tensors that leave each call of the selected modules.

    Args:
        selector: A path such as "fc1", a glob such as "layer*.conv1", a class such as `nn.Linear`, a function of
            `(path, module)`, or a list of those. "relu#2" is a module's second call.

    Returns:
        A site, for a network's edits and for the analyses.

    Raises:
        TypeError: `selector` is none of those.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.record(model, x)
        >>> handle = net.splice(ann.after("0"), ann.nn.GaussianNoise(0.1))
    """
    return Site("after", (_checked(selector),))


def between(a: Selector, b: Selector) -> Site:
    """Name only the edges that lead directly from one module to another.

    Args:
        a: The modules that the tensor comes from. It is a selector, as for `before`.
        b: The modules that it goes to.

    Returns:
        A site. Other readers of the same tensor are not affected by an edit there.

    Raises:
        TypeError: `a` or `b` is no selector.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.record(model, x)
        >>> handle = net.splice(ann.between("1", "2"), ann.nn.Clamp())
    """
    return Site("between", (_checked(a), _checked(b)))


def param(glob: str | Sequence[str]) -> Site:
    """Name parameters on their way to their uses. An edit there leaves the stored values alone.

    Args:
        glob: A pattern on the names of `model.named_parameters()`, such as `"*.weight"`, or a list of them.

    Returns:
        A site.

    Raises:
        TypeError: `glob` is not text.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.record(model, x)
        >>> handle = net.splice(ann.param("*.weight"), ann.nn.GaussianNoise(0.02))
    """
    if not all(isinstance(one, str) for one in listed(glob)):
        raise TypeError(f'param() takes a glob on parameter names, such as "fc*.weight", not {show(glob)}.')
    return Site("param", (glob,))


def on_chip(selector: Selector, point: str) -> Site:
    """Name a point inside converted layers. Values and gradients there are in a tile's units.

    In those units, the input range and each output's largest weight are 1. The site works with `splice`, `detach`,
    `grad`, `explain` and `History`. If a selected layer's chip lacks the point, they raise a `GraphError` that lists
    the points which it has.

    Args:
        selector: Modules with their descendants, as for `before`, or the name of a layer, such as "attention.q_proj".
        point: "inputs" is the input after the DAC. "weights" is the matrix `[outputs, rows]` as the chip holds it.
            "sums" is each tile's sums, before their noise and the ADC.

    Returns:
        A site.

    Raises:
        TypeError: `selector` is no selector, or `point` is not text.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.convert(model, ann.hardware.Crossbar(), x)
        >>> handle = net.splice(ann.on_chip("0", "sums"), ann.nn.GaussianNoise(0.1))
        >>> inputs = ann.explain(net, None, x).value(ann.on_chip("0", "inputs"))
        >>> bool(inputs.abs().max() <= 1)
        True
    """
    if not isinstance(point, str) or not point:
        raise TypeError(f'on_chip() takes the name of one point, such as "sums", not {show(point)}.')
    return Site("on_chip", (_checked(selector),), point=point)


def grad(site: Site) -> Site:
    """Name the gradient that flows back through a site.

    Args:
        site: From `before`, `after`, `between`, `param` or `on_chip`.

    Returns:
        A site in the backward pass.

    Raises:
        TypeError: `site` is no site.
        GraphError: It is a gradient already.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> net = ann.record(model, x)
        >>> handle = net.splice(ann.grad(ann.after("0")), ann.precision.Quantize(8, "max"))
    """
    if checked_site(site).backward:
        raise GraphError(f"{site} is a gradient already. Use it without a second grad().")
    return replace(site, backward=True)


def checked_site(site: Site) -> Site:
    if not isinstance(site, Site):
        raise TypeError(f"{show(site)} is not a site. Write before({show(site)}), after({show(site)}) or param(...).")
    return site


def listed(selector: Selector) -> list[OneSelector]:
    if isinstance(selector, list | tuple | set | frozenset):
        return [one for part in selector for one in listed(part)]
    return [selector]  # type: ignore[list-item]


def _checked(selector: Selector) -> Selector:
    for one in listed(selector):
        if isinstance(one, nn.Module | Site) or not (isinstance(one, str) or callable(one)):
            raise TypeError(
                f'{show(one)} is not a selector. Give a path such as "fc*", a class such as nn.Linear, '
                "a function of (path, module), or a list of those."
            )
    return selector


def show(selector: object) -> str:
    if isinstance(selector, list | tuple):
        return f"[{', '.join(map(show, selector))}]"
    if isinstance(selector, str):
        return f'"{selector}"'
    if isinstance(selector, nn.Module):
        return f"a {type(selector).__name__} instance"
    return getattr(selector, "__name__", None) or repr(selector)


@dataclass(frozen=True)
class Selection:
    """A selector, resolved to paths so that it can be pickled and holds in every recording."""

    paths: frozenset[str] = frozenset()
    calls: tuple[str, ...] = ()  # globs on node names with "#"

    def includes(self, frame: Frame) -> bool:
        if not frame.is_operation and frame.path in self.paths:
            return True
        return bool(self.calls) and any(fnmatchcase(f"{frame.path}#{frame.number}", glob) for glob in self.calls)

    def matches(self, frame: Frame) -> bool:
        """Of nested matches, only the outermost counts."""
        return self.includes(frame) and not any(map(self.includes, frame.ancestors()))


def select(selector: Selector, index: ModelIndex, what: str, parameters: bool = False) -> Selection:
    """With `parameters`, text that matches no module may name parameters."""
    paths: set[str] = set()
    calls = tuple(one for one in listed(_checked(selector)) if isinstance(one, str) and "#" in one)
    others = tuple(one for one in listed(selector) if one not in calls)
    for one in others:
        found = _paths_matching(one, index)
        if not found and isinstance(one, str):  # also in a list, where a slip of the pen would otherwise pass unnoticed
            names = [name for held in index.held for name in held.names] if parameters else []
            if not (found := set(_matching(one, names))):
                raise no_match(what, one, index.aliases)
        paths |= found
    return Selection(frozenset(paths), calls)


def _paths_matching(one: OneSelector, index: ModelIndex) -> set[str]:
    if isinstance(one, str):
        return {index.aliases[alias] for alias in _matching("" if one == display("") else one, index.aliases)}
    if isinstance(one, type):
        return {
            path for path, module in (*index.modules.items(), *index.replacements.items()) if isinstance(module, one)
        }
    return {path for alias, path in index.aliases.items() if one(alias, index.modules[path])}


@dataclass(frozen=True)
class LayerSelection:
    """Converted layers, by their own names or by the paths of modules that they lie within."""

    names: frozenset[str] = frozenset()
    paths: frozenset[str] = frozenset()

    def includes(self, name: str, path: str) -> bool:
        return name in self.names or any(within(path, outer) for outer in self.paths)


def select_layers(selector: Selector, index: ModelIndex, layers: Collection[str], what: str) -> LayerSelection:
    """Text may also name one of `layers` that is no module, such as "attention.q_proj"."""
    if isinstance(selector, str) and selector in layers:
        return LayerSelection(frozenset([selector]))
    names: set[str] = set()
    paths: set[str] = set()
    for one in listed(_checked(selector)):
        names.update(found := _matching(one, layers) if isinstance(one, str) else [])
        if not found or _matching(str(one), index.aliases):
            paths |= select(one, index, what).paths
    return LayerSelection(frozenset(names), frozenset(paths))


def _matching(glob: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if name == glob or fnmatchcase(name, glob)]


def module_path(frame: Frame) -> str:
    return frame.parent.path if frame.is_operation and frame.parent else frame.path


def no_match(what: str, selector: Selector, names: Iterable[str], noun: str = "module that ran") -> GraphError:
    word = next((one for one in listed(selector) if isinstance(one, str)), show(selector))
    return GraphError(f"{what} matches no {noun}. {nearest(word, names)}net.summary() lists them all.")


@dataclass(frozen=True, eq=False)
class Edge:
    """One tensor at one site of one call."""

    kind: str
    frame: Frame  # for a parameter or a converted layer, a stand-in whose path is its name
    slot: int = 0  # among the call's distinct floating-point tensors, or among a layer's tiles
    producers: tuple[Frame, ...] = ()  # for `between`: what the tensor came out of, innermost first
    point: str = ""  # for `on_chip`

    @staticmethod
    def of(parameter: str) -> Edge:
        return Edge("param", Frame(parameter, 1, None))

    @property
    def path(self) -> str:
        """Of the module that it belongs to."""
        if self.point and self.frame.parent is not None:
            return self.frame.parent.path
        return self.frame.path.rpartition(".")[0] if self.kind == "param" else module_path(self.frame)

    @property
    def lookup(self) -> str:
        """What `EditList.near` knows its edits by."""
        return ON_CHIP if self.point else self.frame.path

    @property
    def node(self) -> str:
        return self.frame.name + self._suffix

    @property
    def name(self) -> str:
        parts = (*(frame.name for frame in self.producers[-1:]), self.node, self.point)
        return f"{self.kind}({', '.join(filter(None, parts))})"

    @property
    def key(self) -> str:
        """The same for every call of a module, which all share one copy of what is spliced in."""
        ends = (*self.producers[-1:], self.frame)
        return "->".join(frame.name if frame.is_operation else display(frame.path) for frame in ends) + self._suffix

    @property
    def _suffix(self) -> str:
        return "" if not self.slot else f"[{self.slot}]" if self.point else f":{self.slot}"


@dataclass(frozen=True)
class ResolvedSite:
    """A site, resolved."""

    text: str
    kind: str
    selection: Selection
    sources: Selection = Selection()  # for `between`
    parameters: frozenset[str] = frozenset()
    backward: bool = False
    point: str = ""  # for `on_chip`, with the layers
    layers: LayerSelection = LayerSelection()

    def covers(self, edge: Edge) -> bool:
        if edge.point:
            return edge.point == self.point and self.layers.includes(edge.frame.path, edge.path)
        if edge.kind == "param":
            return edge.frame.path in self.parameters
        # A weight under `parametrize` is the result of a call.
        if edge.kind != ("after" if self.kind == "param" else self.kind) or not self.selection.matches(edge.frame):
            return False
        return self.kind != "between" or any(map(self.sources.matches, edge.producers))


def resolve(site: Site, index: ModelIndex, layers: Collection[str]) -> ResolvedSite:
    """`layers` are the names of the converted layers."""
    text = repr(checked_site(site))
    if site.point:
        chosen = select_layers(site.selectors[0], index, layers, text)
        return ResolvedSite(text, site.kind, Selection(), backward=site.backward, point=site.point, layers=chosen)
    if site.kind != "param":
        *sources, selection = (select(selector, index, text) for selector in site.selectors)
        return ResolvedSite(text, site.kind, selection, sources[0] if sources else Selection(), backward=site.backward)
    globs, names = tuple(map(str, listed(site.selectors[0]))), weight_names(index)
    for glob in globs:
        if not _matching(glob, names):
            raise no_match(text, glob, names, "parameter")
    return param_site(text, globs, index, site.backward)


def weight_names(index: ModelIndex) -> dict[str, str]:
    """By each name of a weight, its first name; or under `parametrize`, the path of the module that makes it."""
    weights = (*(held for held in index.held if held.kind == "parameter"), *index.computed)
    return {name: held.name for held in weights for name in held.names} | {
        alias.replace("parametrizations.", ""): path
        for alias, path in index.aliases.items()
        if isinstance(index.modules[path], nn.utils.parametrize.ParametrizationList)
    }


def param_site(text: str, globs: Collection[str], index: ModelIndex, backward: bool) -> ResolvedSite:
    names = weight_names(index)
    found = {names[name] for glob in globs for name in _matching(glob, names)}
    paths = found & index.modules.keys()
    # Noise goes on a computed weight or on what it is computed from, and never on both.
    parameters = {name for name in found - paths if not any(name.startswith(path + ".") for path in paths)}
    parameters -= {held.name for held, sources in index.computed.items() if parameters.intersection(sources)}
    return ResolvedSite(text, "param", Selection(frozenset(paths)), parameters=frozenset(parameters), backward=backward)
