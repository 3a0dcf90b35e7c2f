"""A Sphinx extension that finishes the reference: the command line, public names only, and links from `names`."""

import re
import subprocess
import sys
from collections import defaultdict
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util.nodes import make_refnode

import analognn

PACKAGES = ["analysis", "experiment", "hardware", "nn", "precision", "kernels", "remote"]
MODULES = [analognn, *(getattr(analognn, name) for name in PACKAGES)]
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}


def append_commands(app: Sphinx, docname: str, source: list[str]) -> None:
    if docname == "docs/reference/commands":
        command = [sys.executable, "-m", "typer", "analognn.cli", "utils", "docs", "--name", "analognn"]
        text = subprocess.check_output(command, encoding="utf-8")
        source[0] += text[text.index("\n## ") :]


def show_public_base(app: Sphinx, name: str, cls: type, options: Any, bases: list[Any]) -> None:
    """Name the nearest base that a user can import, in place of the private ones."""
    ours = [base for base in cls.__mro__[1:] if any(base is value for value in PUBLIC.values())]
    others = [base for base in cls.__mro__[1:] if not base.__module__.startswith("analognn")]
    bases[:] = (ours + others)[:1]


def tidy_entries(app: Sphinx, doctree: nodes.document) -> None:
    """Hide the module of a class that is only ever returned, since it may move. Drop the empty "Bases: object"."""
    for signature in doctree.findall(addnodes.desc_signature):
        if signature.get("module") not in [module.__name__ for module in MODULES]:
            for prefix in list(signature.findall(addnodes.desc_addname)):
                prefix.parent.remove(prefix)
    for paragraph in list(doctree.findall(nodes.paragraph)):
        if paragraph.astext() == "Bases: object":
            paragraph.parent.remove(paragraph)


def tidy_signature(
    app: Sphinx, what: str, name: str, value: Any, options: Any, signature: str | None, result: str | None
) -> tuple[str, str | None] | None:
    """Sphinx garbles a type alias inside a union, and cannot parse the default of a dataclass's factory."""
    if not signature:
        return None
    return re.sub(r"TypeAliasForwardRef\('(\w+)'\)", r"\1", signature).replace("<factory>", "..."), result


def arguments_around(node: nodes.Element) -> set[str]:
    """The names of the arguments of the entries that a node is in. `step` is one of a device, and a function too."""
    names = set()
    while node := node.parent:
        if isinstance(node, addnodes.desc):
            names |= {re.split("[:=]", argument.astext())[0] for argument in node[0].findall(addnodes.desc_parameter)}
    return names


def link_names(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    """Link code such as `ann.convert` or `net.summary()` to its entry.

    In the reference, a short name such as `Crossbar` is linked too, if it can mean one thing only. Other pages also
    name the classes of other libraries, which may be called the same.
    """
    entries = app.env.domains.python_domain.objects
    by_ending = defaultdict(list)
    for name, entry in entries.items():
        if not entry.aliased and docname.startswith("docs/reference/"):
            parts = name.split(".")
            for ending in {parts[-1], ".".join(parts[-2:])}:
                by_ending[ending].append(name)
    for code in list(doctree.findall(nodes.literal)):
        match = re.fullmatch(r"([\w.]+)(\(.*\))?", code.astext())
        if not match or isinstance(code.parent, nodes.reference | nodes.title) or match[1] in arguments_around(code):
            continue
        name = re.sub(r"^net\.", "analognn.Network.", re.sub(r"^ann\.", "analognn.", match[1]))
        if len(meanings := by_ending[name]) == 1 and ("." in name or meanings[0] in PUBLIC or name[0].isupper()):
            name = meanings[0]
        if entry := entries.get(name):
            code.replace_self(make_refnode(app.builder, docname, entry.docname, entry.node_id, code.deepcopy()))


def setup(app: Sphinx) -> None:
    app.connect("source-read", append_commands)
    app.connect("autodoc-process-bases", show_public_base)
    app.connect("autodoc-process-signature", tidy_signature)
    app.connect("doctree-read", tidy_entries)
    app.connect("doctree-resolved", link_names)
