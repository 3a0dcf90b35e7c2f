"""Selectors and sites: how users name modules and edges."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from torch import nn

from analognn._wording import nearest
from analognn.graph.errors import GraphError, display
from analognn.graph.model.index import ModelIndex
from analognn.graph.recording.trace import Frame

OneSelector = str | type[nn.Module] | Callable[[str, nn.Module], bool]
Selector = OneSelector | Sequence[OneSelector]


@dataclass(frozen=True)
class Site:
    """A name for edges. Make one with `before`, `after`, `between`, `param` or `grad`."""

    kind: str
    selectors: tuple[Selector, ...]
    backward: bool = False

    def __repr__(self) -> str:
        text = f"{self.kind}({', '.join(map(show, self.selectors))})"
        return f"grad({text})" if self.backward else text


def before(selector: Selector) -> Site:
    """The floating-point tensors that enter each call of the selected modules."""
    return Site("before", (_checked(selector),))


def after(selector: Selector) -> Site:
    """The floating-point tensors that leave each call of the selected modules."""
    return Site("after", (_checked(selector),))


def between(a: Selector, b: Selector) -> Site:
    """Only the direct edges from `a` to `b`."""
    return Site("between", (_checked(a), _checked(b)))


def param(glob: str | Sequence[str]) -> Site:
    """The parameters whose names match, on their way to their uses."""
    if not all(isinstance(one, str) for one in listed(glob)):
        raise TypeError(f'param() takes a glob on parameter names, such as "fc*.weight", not {show(glob)}.')
    return Site("param", (glob,))


def grad(site: Site) -> Site:
    """The gradient that flows back through `site`."""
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


def select(selector: Selector, index: ModelIndex, what: str) -> Selection:
    paths: set[str] = set()
    calls = []
    for one in listed(_checked(selector)):
        if isinstance(one, str) and "#" in one:
            calls.append(one)
        elif isinstance(one, str):
            one = "" if one == display("") else one
            found = {path for alias, path in index.aliases.items() if alias == one or fnmatchcase(alias, one)}
            if not found:  # also in a list, where a slip of the pen would otherwise pass unnoticed
                raise no_match(what, one, index.aliases)
            paths |= found
        elif isinstance(one, type):
            pairs = (*index.modules.items(), *index.replacements.items())
            paths |= {path for path, module in pairs if isinstance(module, one)}
        else:
            paths |= {path for alias, path in index.aliases.items() if one(alias, index.modules[path])}
    return Selection(frozenset(paths), tuple(calls))


def no_match(what: str, selector: Selector, names: Iterable[str], noun: str = "module that ran") -> GraphError:
    word = next((one for one in listed(selector) if isinstance(one, str)), show(selector))
    return GraphError(f"{what} matches no {noun}. {nearest(word, names)}net.summary() lists them all.")


@dataclass(frozen=True, eq=False)
class Edge:
    """One tensor at one site of one call."""

    kind: str
    frame: Frame  # for a parameter, a stand-in whose path is the parameter's name
    slot: int = 0  # among the call's distinct floating-point tensors
    producers: tuple[Frame, ...] = ()  # for `between`: what the tensor came out of, innermost first

    @staticmethod
    def of(parameter: str) -> Edge:
        return Edge("param", Frame(parameter, 1, None))

    @property
    def node(self) -> str:
        return self.frame.name + (f":{self.slot}" if self.slot else "")

    @property
    def name(self) -> str:
        return f"{self.kind}({self.producers[-1].name + ', ' if self.producers else ''}{self.node})"

    @property
    def key(self) -> str:
        """The same for every call of a module, which all share one copy of what is spliced in."""
        own = "->".join(frame.name if frame.is_operation else display(frame.path) for frame in self._ends)
        return own + (f":{self.slot}" if self.slot else "")

    @property
    def _ends(self) -> tuple[Frame, ...]:
        return (*self.producers[-1:], self.frame)


@dataclass(frozen=True)
class ResolvedSite:
    """A site, resolved."""

    text: str
    kind: str
    selection: Selection
    sources: Selection = Selection()  # for `between`
    parameters: frozenset[str] = frozenset()
    backward: bool = False

    def covers(self, edge: Edge) -> bool:
        if edge.kind == "param":
            return edge.frame.path in self.parameters
        # A weight under `parametrize` is the result of a call.
        if edge.kind != ("after" if self.kind == "param" else self.kind) or not self.selection.matches(edge.frame):
            return False
        return self.kind != "between" or any(map(self.sources.matches, edge.producers))


def resolve(site: Site, index: ModelIndex) -> ResolvedSite:
    text = repr(checked_site(site))
    if site.kind != "param":
        *sources, selection = (select(selector, index, text) for selector in site.selectors)
        return ResolvedSite(text, site.kind, selection, sources[0] if sources else Selection(), backward=site.backward)
    names = {name: held.name for held in index.held if held.kind == "parameter" for name in held.names}
    makers = {
        alias.replace("parametrizations.", ""): path
        for alias, path in index.aliases.items()
        if isinstance(index.modules[path], nn.utils.parametrize.ParametrizationList)
    }
    parameters: set[str] = set()
    paths: set[str] = set()
    for glob in listed(site.selectors[0]):
        found = {name for name in (*names, *makers) if name == glob or fnmatchcase(name, str(glob))}
        if not found:
            raise no_match(text, glob, (*names, *makers), "parameter")
        paths |= {makers[name] for name in found & makers.keys()}
        parameters |= {names[name] for name in found - makers.keys()}
    # Noise goes on a parametrized weight once, not on what it is computed from as well.
    parameters = {name for name in parameters if not any(name.startswith(path + ".") for path in paths)}
    return ResolvedSite(
        text, "param", Selection(frozenset(paths)), parameters=frozenset(parameters), backward=site.backward
    )
