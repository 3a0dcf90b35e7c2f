"""`help()` on a public name explains each argument and shows an example, which is run here."""

import doctest
import importlib
import inspect
import re

import pytest
import torch

import analognn as ann

PACKAGES = ["analysis", "experiment", "hardware", "kernels", "nn", "precision", "remote"]
MADE_BY_THE_PACKAGE = {"Network", "Diagnosis", "Explanation", "Picture", "Ranking", "Product"}
MADE_BY_THE_PACKAGE |= {"Cost", "DesignPoint", "Front"}


def public_names():
    """The functions and classes of each package, and the methods that `Network` adds to those of a module."""
    found = {}
    for module in [ann, *(importlib.import_module(f"analognn.{name}") for name in PACKAGES)]:
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for name, value in vars(ann.Network).items():
        if not name.startswith("_") and not hasattr(torch.nn.Module, name):
            found[f"analognn.Network.{name}"] = value
    return {name: value for name, value in found.items() if inspect.isclass(value) or inspect.isroutine(value)}


def is_called_by_users(value):
    is_error = inspect.isclass(value) and issubclass(value, BaseException)
    return not is_error and value.__name__ not in MADE_BY_THE_PACKAGE


def parameters(value):
    # A module without an __init__ of its own takes *args and **kwargs only to refuse them.
    if inspect.isclass(value) and value.__init__ is torch.nn.Module.__init__:
        return []
    return [name for name in inspect.signature(value).parameters if name != "self"]


PUBLIC = public_names()


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if is_called_by_users(value)])
def test_each_parameter_is_named(name):
    text = PUBLIC[name].__doc__ or ""
    prose = "".join(part for part in doctest.DocTestParser().parse(text) if isinstance(part, str))
    assert [parameter for parameter in parameters(PUBLIC[name]) if not re.search(rf"\b{parameter}\b", prose)] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_there_is_an_example_and_it_runs(name, tmp_path, monkeypatch):
    assert doctest.DocTestParser().get_examples(PUBLIC[name].__doc__ or ""), f"{name} has no example"
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "nn": torch.nn, "ann": ann, "__name__": "__main__"}
    runner, failures = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    with ann.kernels.use_backend("torch"):
        for test in doctest.DocTestFinder().find(PUBLIC[name], name, module=False, globs=names):  # methods too
            runner.run(test, out=failures.append)
    assert not failures, "".join(failures)
