"""What the package's other parts may use of `graph`'s insides. None of it is public.

They import either from `analognn.graph` or from here, and `make test` checks that. So a file in `graph/` can move
without touching another package.
"""

# ruff: noqa: F401
from analognn.graph.api import chosen_conversions, with_edit_list
from analognn.graph.chip import ChipPoint, ChipState, LayerFacts, current_host
from analognn.graph.edit.conversion import Conversion
from analognn.graph.edit.coverage import LOST_WEIGHTS
from analognn.graph.edit.edit_list import EditList
from analognn.graph.edit.kinds import Added, Edit, Replace, Splice, parts_of
from analognn.graph.edit.mapped_layer import LayerCall, MappedLayer, layers_computed_by
from analognn.graph.edit.records import calls_named, from_records, to_records
from analognn.graph.edit.sites import Edge, LayerSelection, ResolvedSite, Selection, listed, resolve
from analognn.graph.engines.plan import Plan
from analognn.graph.engines.stepwise import Gradient, Observer
from analognn.graph.errors import display, warn
from analognn.graph.lower.backward import BackwardNode
from analognn.graph.lower.program import Step
from analognn.graph.model.index import ModelIndex
from analognn.graph.model.pytree import CopyingTensors, copy_tree, flatten, is_signal, unflatten
from analognn.graph.model.rng_state import (
    GENERATORS,
    GeneratorStates,
    generators_restored,
    private_generator,
    python_random_state,
)
from analognn.graph.model.sandbox import sandboxed
from analognn.graph.model.sharding import (
    active_replicas,
    change_whole,
    gathered,
    is_fsdp,
    is_sharded,
    needs_whole_model,
)
from analognn.graph.model.torch_modes import TorchModes, outside_checkpoint, outside_inference_mode
from analognn.graph.network import planner_of
from analognn.graph.product import reports_changed_by
from analognn.graph.recording.op_mode import layer_name
from analognn.graph.recording.trace import Operation, is_builtin, is_leaf
from analognn.graph.recording.work import WorkCounter
from analognn.graph.runtime.loss_scale import loss_scale
from analognn.graph.runtime.measurements import Measure, measuring_through
from analognn.graph.runtime.readings import Imprint, values_of
from analognn.graph.runtime.run_state import fixed_key, key_in_force
from analognn.graph.runtime.splices import Tap
from analognn.graph.views.networkx_graphs import backward_graph, describe, forward_graph
