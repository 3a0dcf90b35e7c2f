"""The site's navigation has every page, and its reference every public name. `make docs` checks the links."""

import functools
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import analognn as ann

ROOT = Path(__file__).parent.parent
PACKAGES = ["analysis", "experiment", "hardware", "kernels", "nn", "precision", "remote"]
MODULES = [ann, *(importlib.import_module(f"analognn.{name}") for name in PACKAGES)]
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}

REFERENCE = "".join(page.read_text(encoding="utf-8") for page in sorted((ROOT / "docs/reference").glob("*.md")))
# By each entry's name, the options under it.
OPTIONS = dict(re.findall(r"^\.\. (?:auto\w+|py:data):: ([\w.]+).*\n((?: +:.*\n)*)", REFERENCE, re.MULTILINE))
ENTRIES = {name: pkgutil.resolve_name(name) for name in OPTIONS}
CLASSES = {name: value for name, value in ENTRIES.items() if inspect.isclass(value)}


def methods(cls):
    """The public methods and properties that a class adds to those of its bases."""
    kinds = property, functools.cached_property, classmethod, staticmethod
    return {
        name: getattr(cls, name)
        for name, value in vars(cls).items()
        if not name.startswith("_") and (inspect.isfunction(value) or isinstance(value, kinds))
        if not any(hasattr(base, name) for base in cls.__bases__)
    }


def test_every_page_is_in_the_navigation():
    navigation = (ROOT / "docs/site/navigation.yml").read_text(encoding="utf-8")
    listed = re.findall(r"^(?:root| *- file): (\S+)", navigation, re.MULTILINE)
    patterns = "README.md", "CONTRIBUTING.md", "docs/*.md", "docs/*.ipynb", "docs/reference/*.md"
    pages = [page.relative_to(ROOT).with_suffix("").as_posix() for pattern in patterns for page in ROOT.glob(pattern)]
    assert [page for page in pages if page not in listed] == []


def test_every_public_name_is_in_the_reference():
    def is_a_mentioned_alias(name):
        return PUBLIC[name] in ENTRIES.values() and f"`{name.replace('analognn.', 'ann.')}`" in REFERENCE

    names = [name for name, value in PUBLIC.items() if not inspect.ismodule(value)]
    assert [name for name in names if name not in ENTRIES and not is_a_mentioned_alias(name)] == []


def test_every_class_that_a_public_function_returns_is_in_the_reference():
    functions = [value for value in PUBLIC.values() if inspect.isfunction(value)]
    functions += [getattr(method, "fget", method) for method in methods(ann.Network).values()]
    returned = {
        inspect.unwrap(function).__globals__.get(word)
        for function in functions
        for word in re.findall(r"\b[A-Z]\w+", str(function.__annotations__.get("return")))
    }
    ours = {cls for cls in returned if inspect.isclass(cls) and cls.__module__.startswith("analognn.")}
    assert ann.Network in ours and ours - set(CLASSES.values()) == set()


def test_every_public_method_is_in_the_reference():
    """Sphinx shows a method that has a docstring. One that only the package calls is named in `:exclude-members:`."""
    missing = [
        f"{entry}.{name}"
        for entry, cls in CLASSES.items()
        for name, method in methods(cls).items()
        if not method.__doc__
        if not re.search(rf"^ +{name}: ", cls.__doc__, re.MULTILINE)  # under "Attributes:"
        if not re.search(rf":exclude-members:.*\b{name}\b", OPTIONS[entry])
    ]
    assert missing == [] and OPTIONS["analognn.Network"] == ""
