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
    """Offer a device to other processes, from a background thread. Calls are answered one at a time.

    Args:
        function: Drives the device. It gets CPU tensors: from a `RemoteLayer`, the inputs and then the twin's
            parameters. It returns a tensor, a NumPy array, or a tuple of them. What it raises reaches the client as a
            `RemoteError`.
        name: What clients call this server. It is made of letters, digits, "_", "-", "." and "/", as in "lab/chip-1".
        listen: The address, as "tcp/HOST:PORT". "tls" or "quic" may stand for "tcp", and port 0 picks a free port.
        config: Zenoh settings, such as TLS and authentication: a dict, or the path of a JSON5 file.
        max_bytes: The largest request or reply, in bytes. It must be at least 1024.
        public: Allow an address that is not loopback. Whoever can reach it can then use the server.

    Returns:
        The running server, whose `endpoint` is the address to connect to. Call its `close()`, or use it in a `with`
        block.

    Raises:
        TypeError: `function` cannot be called, or `config` is neither a dict nor a path.
        ValueError: A setting is not valid, the address is not loopback and `public` is not set, or the port is taken.

    Example:
        >>> with ann.remote.serve(torch.neg, "chip", listen="tcp/127.0.0.1:0") as server:
        ...     with ann.remote.RemoteDevice("chip", server.endpoint) as device:
        ...         device(torch.ones(2))
        tensor([-1., -1.])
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
    """Offer a device as `serve` does, but from the calling thread, which some instrument drivers need.

    It prints the address, and returns None after Ctrl-C or, on the main thread, SIGTERM.

    Args:
        function: Drives the device. It gets CPU tensors: from a `RemoteLayer`, the inputs and then the twin's
            parameters. It returns a tensor, a NumPy array, or a tuple of them. What it raises reaches the client as a
            `RemoteError`.
        name: What clients call this server. It is made of letters, digits, "_", "-", "." and "/", as in "lab/chip-1".
        listen: The address, as "tcp/HOST:PORT". "tls" or "quic" may stand for "tcp", and port 0 picks a free port.
        config: Zenoh settings, such as TLS and authentication: a dict, or the path of a JSON5 file.
        max_bytes: The largest request or reply, in bytes. It must be at least 1024.
        public: Allow an address that is not loopback. Whoever can reach it can then use the server.

    Raises:
        TypeError: `function` cannot be called, or `config` is neither a dict nor a path.
        ValueError: A setting is not valid, the address is not loopback and `public` is not set, or the port is taken.

    Example:
        >>> ann.remote.serve_forever(torch.tanh, "chip")  # doctest: +SKIP
        Serving "chip" at tcp/127.0.0.1:7447
    """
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

    It connects on the first call, and again after a fault. A copy has a connection of its own. Call `close()` when
    done, or use it in a `with` block.

    Args:
        name: The name that the server was given.
        connect: Where the server listens, as "tcp/HOST:PORT". "tls" or "quic" may stand for "tcp".
        timeout: The seconds that one attempt may take, connecting included.
        retries: Further attempts after a `NoReplyError`. The device may then run more than once for one call.
        config: Zenoh settings, such as TLS and authentication: a dict, or the path of a JSON5 file.
        max_bytes: The largest request or reply, in bytes. It must be at least 1024.

    Raises:
        ValueError: A setting is not valid. A missing server shows only at the first call.
        TypeError: `config` is neither a dict nor a path.

    Example:
        >>> with ann.remote.serve(torch.add, "adder", listen="tcp/127.0.0.1:0") as server:
        ...     with ann.remote.RemoteDevice("adder", server.endpoint, timeout=5) as device:
        ...         device(torch.ones(2), torch.ones(2))
        tensor([2., 2.])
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
        """Run the served function, and wait for its result.

        Args:
            *tensors: Its arguments, which may be on any device.

        Returns:
            One CPU tensor, or a tuple if the function returned several.

        Raises:
            TypeError: An argument is not a dense tensor of a dtype that can be sent.
            NoReplyError: No attempt was answered in time.
            RemoteError: The function failed, or a message is over `max_bytes`.
        """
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
