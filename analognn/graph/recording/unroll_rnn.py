"""torch's fused recurrent kernels, written out as linear maps so that a chip sees each product at each time step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

State = tuple[Tensor, ...]
KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def unrolled(name: str, args: tuple[Any, ...]) -> Any:
    """What `torch.lstm`, `torch.gru_cell` and their kin return for `args`."""
    kind = name.removesuffix("_cell")
    if kind != name:
        x, hidden, w_input, w_hidden = args[:4]
        b_input, b_hidden = (*args[4:], None, None)[:2]
        new = _cell(kind, F.linear(x, w_input, b_input), _as_state(hidden), w_hidden, b_hidden)
        return new if kind == "lstm" else new[0]
    if not isinstance(args[3], bool):  # a packed sequence
        data, batch_sizes, hidden, *settings = args
        return _stack(kind, data, batch_sizes.tolist(), _as_state(hidden), *settings)
    x, hidden, *settings, batch_first = args
    x = x.transpose(0, 1) if batch_first else x
    steps, batch = x.shape[:2]
    output, *state = _stack(kind, x.flatten(0, 1), [batch] * steps, _as_state(hidden), *settings)
    output = output.unflatten(0, (steps, batch))
    return output.transpose(0, 1) if batch_first else output, *state


def _as_state(hidden: Tensor | Sequence[Tensor]) -> State:
    return (hidden,) if isinstance(hidden, Tensor) else tuple(hidden)


def _cell(kind: str, projected: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    recurrent = F.linear(state[0], weight, bias)
    if kind == "gru":
        (x_reset, x_update, x_new), (h_reset, h_update, h_new) = projected.chunk(3, -1), recurrent.chunk(3, -1)
        new = torch.tanh(x_new + torch.sigmoid(x_reset + h_reset) * h_new)
        return (new + torch.sigmoid(x_update + h_update) * (state[0] - new),)
    if kind == "lstm":
        admit, forget, candidate, emit = (projected + recurrent).chunk(4, -1)
        memory = torch.sigmoid(forget) * state[1] + torch.sigmoid(admit) * torch.tanh(candidate)
        return torch.sigmoid(emit) * torch.tanh(memory), memory
    activation: Callable[[Tensor], Tensor] = torch.tanh if kind == "rnn_tanh" else torch.relu
    return (activation(projected + recurrent),)


def _stack(
    kind: str,
    data: Tensor,
    sizes: list[int],
    initial: State,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> State:
    """`data` holds the time steps one after another, with `sizes[t]` sequences still running at step `t`."""
    directions = 1 + bidirectional
    count = len(weights) // (layers * directions)
    finals = []
    for layer in range(layers):
        if layer and dropout and training:
            data = F.dropout(data, dropout)
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            own, state = weights[index * count : (index + 1) * count], tuple(part[index] for part in initial)
            output, final = _sweep(kind, data, sizes, state, own, has_biases, reverse=direction == 1)
            outputs.append(output)
            finals.append(final)
        data = torch.cat(outputs, -1)
    return data, *(torch.stack(parts) for parts in zip(*finals, strict=True))


def _sweep(
    kind: str, data: Tensor, sizes: list[int], state: State, weights: Sequence[Tensor], has_biases: bool, reverse: bool
) -> tuple[Tensor, State]:
    b_input, b_hidden = weights[2:4] if has_biases else (None, None)
    steps = data.split(sizes)
    outputs = []
    for x in reversed(steps) if reverse else steps:
        running = len(x)
        active = tuple(part[:running] for part in state)
        new = _cell(kind, F.linear(x, weights[0], b_input), active, weights[1], b_hidden)
        if len(weights) % 2:  # an LSTM with a projection
            new = (F.linear(new[0], weights[-1]), new[1])
        outputs.append(new[0])
        if running < len(state[0]):
            new = tuple(torch.cat([part, old[running:]]) for part, old in zip(new, state, strict=True))
        state = new
    return torch.cat(outputs[::-1] if reverse else outputs), state
