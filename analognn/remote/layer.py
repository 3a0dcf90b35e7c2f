"""Physics-aware training (Wright, Onodera et al., Nature 601, 549, 2022) through a device in another process."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from analognn import graph
from analognn.kernels import straight_through
from analognn.remote import session, wire
from analognn.remote.device import RemoteDevice, flatten
from analognn.remote.errors import RemoteError


class RemoteLayer(nn.Module):
    """A layer whose forward pass runs on a device in another process, and whose backward pass uses a model of it.

    That model is the digital twin. A call returns the values that the device measured, with the gradient that the twin
    has at the same inputs. The device is called with the inputs and then the twin's parameters, in their order. While a
    network is being recorded, only the twin runs.

    Args:
        name: The name that the server was given.
        twin: A differentiable module that holds the parameters to train. The device must return what the twin does: a
            tensor or a tuple of them, with the same shapes.
        connect: Where the server listens, as "tcp/HOST:PORT". "tls" or "quic" may stand for "tcp".
        timeout: The seconds that one attempt may take, connecting included.
        retries: Further attempts after a `NoReplyError`. The device may then run more than once for one call.
        config: Zenoh settings, such as TLS and authentication: a dict, or the path of a JSON5 file.
        max_bytes: The largest request or reply, in bytes. It must be at least 1024.

    Raises:
        TypeError: `twin` is not an `nn.Module`, or in a call, it returns something other than tensors.
        ValueError: A setting is not valid.
        RemoteError: In a call, the device fails or returns other shapes than the twin. It is a `NoReplyError` if the
            device does not answer in time.

    Example:
        >>> def chip(x, weight, bias):
        ...     return 0.9 * x @ weight.T + bias
        >>> with ann.remote.serve(chip, "chip", listen="tcp/127.0.0.1:0") as server:
        ...     layer = ann.remote.RemoteLayer("chip", nn.Linear(2, 1), server.endpoint)
        ...     layer(torch.ones(1, 2)).sum().backward()
        ...     layer.close()
        >>> layer.twin.weight.grad
        tensor([[1., 1.]])
    """

    is_hardware = True

    def __init__(
        self,
        name: str,
        twin: nn.Module,
        connect: str = session.LOOPBACK,
        *,
        timeout: float = 10.0,
        retries: int = 0,
        config: session.Config = None,
        max_bytes: int = wire.MAX_BYTES,
    ) -> None:
        super().__init__()
        if not isinstance(twin, nn.Module):
            raise TypeError(f"The twin must be an nn.Module, not a {type(twin).__name__}. Wrap it in one.")
        self.twin = twin
        self.remote = RemoteDevice(name, connect, timeout=timeout, retries=retries, config=config, max_bytes=max_bytes)

    def forward(self, *inputs: Tensor) -> Any:
        if graph.is_recording():
            return self.twin(*inputs)
        # By attribute, which is where a value from a `param` splice stands in for the length of a call.
        parameters = [attrgetter(name)(self.twin) for name, _ in self.twin.named_parameters()]
        request = self.remote._pack([*inputs, *parameters])  # now, for the twin may write to its input
        # The twin goes first, so that inputs which it rejects never reach the device.
        predicted = self.twin(*inputs)
        expected = flatten(predicted)
        if not all(isinstance(output, Tensor) for output in expected):
            raise TypeError(f"The twin of the {self.remote} must return a tensor or a flat tuple of tensors.")
        measured = graph.measured(lambda: self.remote._send(request))
        self._check(measured, expected)
        outputs = [_with_gradient(value, model) for value, model in zip(measured, expected, strict=True)]
        if isinstance(predicted, Tensor):
            return outputs[0]
        return getattr(predicted, "_make", type(predicted))(outputs)

    def close(self) -> None:
        """Drop the connection. Another call opens a new one."""
        self.remote.close()

    def extra_repr(self) -> str:
        return repr(self.remote)

    def _check(self, measured: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        if len(measured) != len(expected) or not all(
            value.shape == model.shape and torch.can_cast(value.dtype, model.dtype)
            for value, model in zip(measured, expected, strict=True)
        ):
            raise RemoteError(
                f"The {self.remote} returned {_shapes(measured)}, but its twin returns {_shapes(expected)}. "
                "They must agree in shape, and in the kind of number."
            )


def _with_gradient(value: Tensor, model: Tensor) -> Tensor:
    value = value.to(model)
    return straight_through(value, model) if model.requires_grad else value


def _shapes(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors[:10]) or "nothing"
