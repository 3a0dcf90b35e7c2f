"""`save` and `load`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from analognn._wording import quoted
from analognn.graph import GraphError, Network, matching_modules
from analognn.graph.introspect import (
    Conversion,
    calls_named,
    from_records,
    planner_of,
    to_records,
    warn,
    with_edit_list,
)
from analognn.saving import folder as files
from analognn.saving.names import Names
from analognn.saving.outline import ANALOG, check_model, outline_of
from analognn.saving.values import Decoder, Encoder


def save(net: Network, folder: str | os.PathLike[str]) -> None:
    """Write a whole network to a folder: its weights, its chips with their settings and state, and its edits.

    The folder gets `analognn.json` and one safetensors file. They replace an earlier save in one step, so a save that
    fails or is cut short leaves that one whole. Other files there are left alone. The model's code is not saved.

    Args:
        net: A network from `record`, `convert` or `from_graph`. Of a DDP wrapper, give its `module`, in one rank.
        folder: It is made if it is missing.

    Raises:
        TypeError: `net` is no network.
        GraphError: An edit holds something that cannot be saved, such as a lambda.
        OSError: The folder cannot be written.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
        >>> ann.save(ann.convert(model, ann.hardware.Crossbar(adc_bits=6), x), "saved")
    """
    planner = planner_of(net)
    with planner.lock:
        planner.follow_model()
        if planner.sharding is not None:
            raise GraphError(
                "ann.save cannot write a sharded network. Save its state with torch.distributed.checkpoint, and load "
                "that into a network that is not sharded."
            )
        state, edit_list = net.state_dict(keep_vars=True), planner.edit_list
        encode = Encoder(net.source, {key: value for key, value in state.items() if isinstance(value, Tensor)})
        content: dict[str, Any] = {"engine": net.engine, "state": list(state), "edits": []}
        for edit, record in zip(edit_list.edits, to_records(edit_list), strict=True):
            content["edits"].append(_encoded(encode, record, edit.text))
        others = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
        content["other state"] = {key: _encoded(encode, value, f'"{key}"') for key, value in others.items()}
        content["recurrent"] = sorted(edit_list.recurrent)
        content["frozen"] = [key for key, one in _added_parameters(net).items() if not one.requires_grad]
        content["model"] = outline_of(net.source)
        files.write(Path(folder).expanduser(), {"own": encode.names.own()} | content, encode.tensors)


def _encoded(encode: Encoder, value: Any, what: str) -> Any:
    try:
        return encode(value)
    except (GraphError, RuntimeError, TypeError) as error:  # the others are from a `__getstate__` that refuses
        raise GraphError(f"{what} cannot be saved. {str(error)[:300].rstrip('.')}.") from error


def _added_parameters(net: Network) -> dict[str, nn.Parameter]:
    return {key: one for key, one in net.named_parameters() if key.startswith(ANALOG)}


def load(
    folder: str | os.PathLike[str],
    model: nn.Module,
    args: Any,
    kwargs: dict[str, Any] | None = None,
    *,
    classes: Iterable[Any] = (),
) -> Network:
    """Put a network that `save` wrote on a fresh instance of its model. No code is run from the folder.

    Args:
        folder: That `save` or `net.save_pretrained` wrote.
        model: Built like the one that was saved. It gets the saved weights, and keeps its device, its types and its
            training flags. If the folder does not fit it, it is left as it was.
        args: An example input, as for `convert`.
        kwargs: The keyword arguments of that example call.
        classes: Your own chips, devices, effects and rules that the network uses, as classes or functions.

    Returns:
        The network. Under one `noise_key`, it computes what the saved one did.

    Raises:
        FileNotFoundError: The folder holds no saved network.
        GraphError: It is damaged or from a newer version, it does not fit the model, or `classes` lacks something.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(4, 2)), torch.randn(16, 4)
        >>> ann.save(net := ann.convert(model, ann.hardware.Crossbar(adc_bits=6), x), "saved")
        >>> again = ann.load("saved", nn.Sequential(nn.Linear(4, 2)), x)
        >>> with ann.noise_key(1):
        ...     torch.equal(again(x), net(x))
        True
    """
    if isinstance(model, Network):  # as from_graph gives it
        if planner_of(model).edit_list.edits:
            raise GraphError("load got a network that has edits. Give it a fresh model, and it makes them again.")
        model = model.source
    if not isinstance(model, nn.Module):
        raise TypeError(f"load takes the folder and then an instance of the model, not a {type(model).__name__}.")
    folder, names = Path(folder).expanduser(), Names([classes] if callable(classes) else classes)
    index, tensors = files.read(folder)
    try:
        if missing := {name: full for name, full in index["own"].items() if name not in names.own()}:
            raise GraphError(
                f"The network in {folder} uses {quoted(missing.values())}. No code is loaded from a folder, so pass "
                f"classes=[{', '.join(missing)}]."
            )
        first = [(tensors[key].dtype, one.dtype) for key, one in model.named_parameters() if key in tensors][:1]
        decode = Decoder(model, tensors, names, dict(first))
        state = {key: tensors[key] if key in tensors else decode(index["other state"][key]) for key in index["state"]}
        check_model(model, state, index["model"], folder)
        frozen = set(index["frozen"])
        records, engine = decode(index["edits"]), index["engine"]
        edit_list = from_records(records)
        edit_list.recurrent = set(index["recurrent"])
        instances = [(record["seed"], record["age"]) for record in records if record["edit"] == "convert"]
    except GraphError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise files.damaged(folder / files.INDEX, error) from error
    net = with_edit_list(model, edit_list, args, kwargs)
    net.engine = engine
    for glob in sorted(calls_named(edit_list)):
        try:
            matching_modules(net, glob)
        except GraphError:
            warn(f'An edit in {folder} is at "{glob}", which this model does not call for the example. It may not act.')
    _load_state(net, state, folder)
    for key, parameter in _added_parameters(net).items():
        parameter.requires_grad_(key not in frozen)
    for conversion, (seed, age) in zip(edit_list.of(Conversion), instances, strict=True):
        conversion.state.seed, conversion.state.age = seed, age  # for the layers that have yet to run
        conversion.state.aged_with = conversion.state.settings
    return net


def _load_state(net: Network, state: Mapping[str, Any], folder: Path) -> None:
    """The chips first, beside the model's present weights, which a failure then leaves alone."""
    analog = {key: value for key, value in state.items() if key.startswith(ANALOG)}
    try:
        net.load_state_dict(net.source.state_dict() | analog)
    except RuntimeError as error:
        raise GraphError(f"The chips and edits in {folder} do not fit this model. {str(error)[:600]}") from error
    net.load_state_dict(state)
