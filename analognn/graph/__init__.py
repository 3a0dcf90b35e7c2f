"""Recording, the two DAGs, edits, the schedule and the engines. Nothing here knows any physics."""

from analognn.graph.api import convert, converted_layers, matching_modules, record, site_shapes
from analognn.graph.edit.handle import Handle
from analognn.graph.edit.sites import Selector, Site, after, before, between, grad, on_chip, param
from analognn.graph.errors import GraphError
from analognn.graph.hand_wired import from_graph
from analognn.graph.lower.program import INPUT, OUTPUT
from analognn.graph.network import Network
from analognn.graph.product import Hardware, Product
from analognn.graph.recording.tracer import is_recording
from analognn.graph.runtime.backward_rule import Call, Gradients
from analognn.graph.runtime.measurements import measured
from analognn.graph.runtime.run_state import noise_key

__all__ = [
    "INPUT",
    "OUTPUT",
    "Call",
    "Gradients",
    "GraphError",
    "Handle",
    "Hardware",
    "Network",
    "Product",
    "Selector",
    "Site",
    "after",
    "before",
    "between",
    "convert",
    "converted_layers",
    "from_graph",
    "grad",
    "is_recording",
    "matching_modules",
    "measured",
    "noise_key",
    "on_chip",
    "param",
    "record",
    "site_shapes",
]
