"""A device is a function from tensors to tensors in another process."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from analognn.remote import session, wire
from analognn.remote.client import Client
from analognn.remote.errors import NoReplyError, RemoteError
from analognn.remote.server import Server
from analognn.remote.wire import Message


def serve(
    function: Callable[..., Any],
    name: str,
    *,
    listen: str = session.LOOPBACK,
    config: session.Config = None,
    max_bytes: int = wire.MAX_BYTES,
    public: bool = False,
) -> Server:
    """Serve `function` on a background thread, one call at a time, until the result is closed.

    It gets CPU tensors: a layer's inputs, then its twin's parameters. It returns tensors or arrays: one, or a tuple.

    Args:
        listen: Port 0 picks a free one; see the result's `endpoint`.
        config: Zenoh settings, such as TLS and authentication: a dict, or the path of a JSON5 file.
        max_bytes: The largest request or reply.
        public: Allow an address that is not loopback.
    """
    return Server("device", _handler(function), name, listen, config, max_bytes, public)._start()


def serve_forever(
    function: Callable[..., Any],
    name: str,
    *,
    listen: str = session.LOOPBACK,
    config: session.Config = None,
    max_bytes: int = wire.MAX_BYTES,
    public: bool = False,
) -> None:
    """As `serve`, but on the calling thread, which some instrument drivers need, until Ctrl-C or SIGTERM."""
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous)
        server = stack.enter_context(Server("device", _handler(function), name, listen, config, max_bytes, public))
        print(f'Serving "{name}" at {server.endpoint}', flush=True)
        server._work()


def _handler(function: Callable[..., Any]) -> Callable[[Message], Message]:
    if not callable(function):
        raise TypeError(f"A device must be a function, not a {type(function).__name__}. Call serve(function, name).")

    def handle(request: Message) -> Message:
        result = function(*request.tensors)
        outputs = flatten(result)
        if not outputs or not all(isinstance(output, Tensor | np.ndarray | np.number) for output in outputs):
            raise RemoteError(f"it returned {type(result).__name__}, not a tensor, an array or a tuple of them.")
        return Message({}, [x if isinstance(x, Tensor) else torch.from_numpy(np.array(x)) for x in outputs])

    return handle


def flatten(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else (result,)


class RemoteDevice(session.Closing):
    """Call a served function with tensors, as when measuring pairs for `fit_twin`. It passes no gradient.

    It connects on the first call, and again after a fault. A copy has a connection of its own.

    Args:
        timeout: Seconds for one attempt, connecting included.
        retries: Further attempts after a `NoReplyError`. The device may then run more than once for one call.
        config: Zenoh settings, such as TLS and authentication: a dict, or the path of a JSON5 file.
        max_bytes: The largest request or reply.
    """

    def __init__(
        self,
        name: str,
        connect: str = session.LOOPBACK,
        *,
        timeout: float = 10.0,
        retries: int = 0,
        config: session.Config = None,
        max_bytes: int = wire.MAX_BYTES,
    ) -> None:
        session.check_number("retries", retries, 0, whole=True)
        self._client = Client("device", name, connect, timeout, config, max_bytes)
        self.retries = retries

    def __call__(self, *tensors: Tensor) -> Any:
        """One CPU tensor, or a tuple of several."""
        outputs = self._send(self._pack(tensors))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def close(self) -> None:
        """Drop the connection. Another call opens a new one."""
        self._client.close()

    def __repr__(self) -> str:
        return str(self._client)

    def _pack(self, tensors: Sequence[Tensor]) -> bytes:
        for index, tensor in enumerate(tensors):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"Argument {index} for the {self} is a {type(tensor).__name__}. It takes only tensors.")
        return self._client.pack(Message({}, tensors))

    def _send(self, data: bytes) -> Sequence[Tensor]:
        for _ in range(self.retries):
            with contextlib.suppress(NoReplyError):
                return self._client.send(data).tensors
        return self._client.send(data).tensors
