"""Where the classes that released pickles name live now.

A pickle names each class by its module. For every module that has moved, `install` puts a stand-in under the old name,
which looks the class up in its new home when it is asked for.
"""

import pkgutil
import sys
import types
from typing import Any

# For each old module: its new name, and the new names of its classes where they differ.
MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "graph.ambient": ("graph.model.torch_modes", {"Ambient": "TorchModes"}),
    "graph.editing": ("graph.edit.edit_list", {"Editing": "EditList"}),
    "graph.edits": ("graph.edit.kinds", {}),
    "graph.example": ("graph.recording.example_call", {"Example": "ExampleCall"}),
    "graph.layers": ("graph.edit.conversion", {"Layer": "MappedLayer"}),
    "graph.sites": ("graph.edit.sites", {"Edges": "ResolvedSite"}),
    "graph.wiring": ("graph.hand_wired", {}),
    "hardware.crossbar_layer": ("hardware.crossbar.layer", {}),
    "hardware.devices": ("hardware.crossbar.devices", {}),
    "hardware.effects": ("hardware.crossbar.effects", {}),
    "hardware.gains": ("hardware.signal_chain.gains", {}),
    "hardware.ranges": ("hardware.crossbar.input_range", {}),
    "analysis.diagnosis": ("analysis.layers.diagnose", {}),
    "analysis.ranking": ("analysis.layers.sensitivity", {}),
    "experiment.split": ("experiment.data.split", {}),
}


class _StandIn(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools that go through all modules ask for these, and must import nothing
            raise AttributeError(name)
        home, renamed = MOVED[self.__name__.removeprefix("analognn.")]
        return pkgutil.resolve_name(f"analognn.{home}:{renamed.get(name, name)}")


def install() -> None:
    sys.modules.update({f"analognn.{old}": _StandIn(f"analognn.{old}") for old in MOVED})
