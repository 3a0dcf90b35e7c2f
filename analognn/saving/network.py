"""`save` and `load`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from analognn._wording import quoted
from analognn.graph import GraphError, Network
from analognn.graph.introspect import Conversion, from_records, paths_named, planner_of, to_records, with_edit_list
from analognn.saving import folder as files
from analognn.saving.names import Names
from analognn.saving.values import Decoder, Encoder

_ANALOG = "analog."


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
        state, edit_list = net.state_dict(keep_vars=True), planner.edit_list
        encode = Encoder(net.source, {key: value for key, value in state.items() if isinstance(value, Tensor)})
        content: dict[str, Any] = {"engine": net.engine, "state": list(state), "edits": []}
        for edit, record in zip(edit_list.edits, to_records(edit_list), strict=True):
            content["edits"].append(_encoded(encode, record, edit.text))
        others = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
        content["other state"] = {key: _encoded(encode, value, f'"{key}"') for key, value in others.items()}
        content["recurrent"] = sorted(edit_list.recurrent)
        content["modules"] = sorted(paths_named(edit_list) & planner.current_index().modules.keys())
        files.write(Path(folder).expanduser(), {"own": encode.names.own()} | content, encode.tensors)


def _encoded(encode: Encoder, value: Any, what: str) -> Any:
    try:
        return encode(value)
    except GraphError as error:
        raise GraphError(f"{what} cannot be saved. {error}.") from None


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
        if missing := [name for name in index["own"] if name not in names.own()]:
            raise GraphError(
                f"The network in {folder} uses your own {quoted(missing)}. No code is loaded from a folder, so pass "
                f"classes=[{', '.join(missing)}]."
            )
        decode = Decoder(model, tensors, names)
        state = {key: tensors[key] if key in tensors else decode(index["other state"][key]) for key in index["state"]}
        _check_model(model, state, index["modules"], folder)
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
    _load_state(net, state, folder)
    for conversion, (seed, age) in zip(edit_list.of(Conversion), instances, strict=True):
        conversion.state.seed, conversion.state.age = seed, age  # for the layers that have yet to run
        conversion.state.aged_with = conversion.state.settings
    return net


def _check_model(model: nn.Module, state: Mapping[str, Any], paths: list[str], folder: Path) -> None:
    own, modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
    sizes = {key: value.shape for key, value in own.items() if _has_shape(value) and _has_shape(state.get(key))}
    differences = {
        "lacks": [key for key in state if key not in own and not key.startswith(_ANALOG)],
        "also has": [key for key in own if key not in state],
        "has another shape for": [key for key, shape in sizes.items() if shape != state[key].shape],
        "has no module": [path for path in paths if path not in modules],
    }
    if found := [f"{words} {quoted(keys, limit=4)}" for words, keys in differences.items() if keys]:
        raise GraphError(f"The network in {folder} is for another model: this one {', and '.join(found)}.")


def _has_shape(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def _load_state(net: Network, state: Mapping[str, Any], folder: Path) -> None:
    """The chips first, beside the model's present weights, which a failure then leaves alone."""
    analog = {key: value for key, value in state.items() if key.startswith(_ANALOG)}
    try:
        net.load_state_dict(net.source.state_dict() | analog)
    except RuntimeError as error:
        raise GraphError(f"The chips and edits in {folder} do not fit this model. {str(error)[:600]}") from error
    net.load_state_dict(state)
