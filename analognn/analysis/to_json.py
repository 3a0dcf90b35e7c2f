"""Records as values that strict JSON can hold. This is the only place where tensors are summarised."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from analognn.analysis.chip_diagram import chip_diagram

if TYPE_CHECKING:
    import networkx as nx

SMALL = 64  # elements
BINS = 32


def to_plain(record: Any, _summaries: dict[int, Any] | None = None) -> Any:
    """NaN and infinity become the texts "nan", "inf" and "-inf", which `float` reads back."""
    summaries = {} if _summaries is None else _summaries
    if isinstance(record, Tensor):
        if id(record) not in summaries:
            summaries[id(record)] = to_plain(summarise(record))
        return summaries[id(record)]
    if dataclasses.is_dataclass(record):
        names = (field.name for field in dataclasses.fields(record) if not field.name.startswith("_"))
        record = {name: getattr(record, name) for name in names}
    if isinstance(record, Mapping):
        return {key: to_plain(value, summaries) for key, value in record.items()}
    if isinstance(record, list | tuple):
        return [to_plain(value, summaries) for value in record]
    if isinstance(record, complex | torch.dtype) or (isinstance(record, float) and not math.isfinite(record)):
        return str(record).removeprefix("torch.")
    return record


def summarise(x: Tensor) -> dict[str, Any]:
    """Statistics cover the finite elements, and for complex numbers their magnitudes."""
    x = x.to_padded_tensor(0.0) if x.is_nested else x.to_dense()
    summary: dict[str, Any] = {"shape": list(x.shape), "dtype": x.dtype}
    if x.numel() <= SMALL:
        return summary | {"values": x.tolist()}
    flat = (x.abs() if x.is_complex() else x).flatten().to("cpu", torch.float64)
    finite = flat if math.isfinite(flat.sum()) else flat[flat.isfinite()]
    summary["not_finite"] = len(flat) - len(finite)
    if not len(finite):
        return summary
    low, high = map(float, finite.aminmax())
    std, mean = map(float, torch.std_mean(finite, correction=0))
    counts = torch.histc(finite, BINS, low, high).long().tolist() if low < high < low + math.inf else [len(finite)]
    zeros = 1 - int(finite.count_nonzero()) / len(finite)
    return summary | {"min": low, "max": high, "mean": mean, "std": std, "zeros": zeros, "histogram": counts}


def graph_data(graph: nx.MultiDiGraph[str]) -> dict[str, Any]:
    """A forward or backward graph, without its live modules."""
    nodes = [
        {
            "name": name,
            **{key: data.get(key) for key in ("kind", "path", "label", "site", "opaque")},
            "hardware": {layer: repr(chip) for layer, chip in data.get("hardware", {}).items()},
            "inside": {
                layer: chip_diagram(points, type(data["hardware"][layer]).__name__)
                for layer, points in data.get("inside", {}).items()
            },
        }
        for name, data in graph.nodes(data=True)
    ]
    edges = [
        {"source": source, "target": target, "detached": False} | to_plain(data)
        for source, target, data in graph.edges(data=True)
    ]
    return {"modules": dict(graph.graph["modules"]), "nodes": nodes, "edges": edges}
