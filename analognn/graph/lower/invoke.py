"""Calling one node. A recorded node and a call inside an opaque one both go through here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from analognn.graph.model.pytree import Spec, flatten
from analognn.graph.runtime.backward_rule import RuleRunner
from analognn.graph.runtime.run_state import RunState

# From the run, the input tensors and the parameters by name, to the result. Without a run, it is the digital function.
Body = Callable[[RunState | None, list[Tensor], Mapping[str, Tensor]], Any]


def written_on_copies(tensors: Sequence[Tensor], writes: Iterable[int]) -> list[Tensor]:
    """`tensors`, with copies at the positions that will be written to, since others may read the originals."""
    copies = {id(tensors[i]): tensors[i].clone() for i in writes}
    return [copies.get(id(tensor), tensor) for tensor in tensors]


def invoke(
    body: Body,
    runner: RuleRunner | None,
    run: RunState,
    inputs: Sequence[Tensor],
    params: Mapping[str, Tensor],
    writes: Sequence[int],
    written: Sequence[int] = (),
) -> tuple[list[Tensor], Spec]:
    """The tensors of the result followed by the inputs at the positions `written`, and the result's structure."""

    def forward(run: RunState | None, inputs: Sequence[Tensor], params: Mapping[str, Tensor]) -> Any:
        inputs = written_on_copies(inputs, writes)
        outputs, spec = flatten(body(run, inputs, params))
        return outputs + [inputs[i] for i in written], spec

    return forward(run, inputs, params) if runner is None else runner(run, forward, inputs, params)
