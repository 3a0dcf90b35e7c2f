"""Asking a network in another process for its values and gradients. It answers from its history."""

from __future__ import annotations

import contextlib
import copy
import logging
import time
from collections.abc import Callable
from typing import Any

import zenoh
from torch import Tensor

from analognn.analysis import History, StepNotKept
from analognn.graph import GraphError, Site
from analognn.graph.introspect import listed
from analognn.remote import session, wire
from analognn.remote.client import Client, is_matched
from analognn.remote.errors import RemoteError
from analognn.remote.server import Server
from analognn.remote.wire import Message

_SELECTORS = {"before": 1, "after": 1, "param": 1, "between": 2}
_log = logging.getLogger("analognn.remote")


def serve_history(
    history: History,
    name: str,
    *,
    listen: str = session.LOOPBACK,
    config: session.Config = None,
    max_bytes: int = wire.MAX_BYTES,
    public: bool = False,
) -> Server:
    """Let other processes ask for the values and gradients of a running network, through a `RemoteHistory`.

    The questions are answered from a background thread, so training goes on meanwhile.

    Args:
        history: The `ann.analysis.History` that keeps the network's last steps.
        name: What clients call this server. It is made of letters, digits, "_", "-", "." and "/", as in "lab/chip-1".
        listen: The address, as "tcp/HOST:PORT". "tls" or "quic" may stand for "tcp", and port 0 picks a free port.
        config: Zenoh settings, such as TLS and authentication: a dict, or the path of a JSON5 file.
        max_bytes: The largest request or reply, in bytes. It must be at least 1024.
        public: Allow an address that is not loopback. Whoever can reach it can then use the server.

    Returns:
        The running server, whose `endpoint` is the address to connect to. Call its `close()`, or use it in a `with`
        block.

    Raises:
        TypeError: `history` is not a `History`, or `config` is neither a dict nor a path.
        ValueError: A setting is not valid, the address is not loopback and `public` is not set, or the port is taken.

    Example:
        >>> x = torch.ones(1, 2)
        >>> net = ann.record(nn.Sequential(nn.ReLU()), x)
        >>> history = ann.analysis.History(net)
        >>> server = ann.remote.serve_history(history, "run", listen="tcp/127.0.0.1:0")
        >>> y = net(x)
        >>> with history, server, ann.remote.RemoteHistory("run", server.endpoint) as remote:
        ...     remote.steps
        [0]
    """
    if not isinstance(history, History):
        raise TypeError(f"serve_history takes an ann.analysis.History(net), not a {type(history).__name__}.")
    return _HistoryServer(history, name, listen, config, max_bytes, public)._start()


class _HistoryServer(Server):
    def __init__(self, history: History, *settings: Any) -> None:
        self._history = history
        self._publishers: dict[str, zenoh.Publisher] = {}
        super().__init__("network", self._query, *settings)
        self._stop_listening = history._listen(self._publish)

    def close(self) -> None:
        self._stop_listening()
        super().close()

    def _query(self, request: Message) -> Message:
        history, fields = self._history, request.fields
        question, step = fields.get("ask"), fields.get("step")
        try:
            if question == "steps":
                return Message({"list": history.steps})
            if question in ("inputs", "outputs", "sites"):
                return Message({"list": getattr(history, question)(step)})
            if question == "value":
                return _packed(history.value(_site_from(fields.get("site")), step))
            if question == "grad" and isinstance(output := fields.get("output"), str | int):
                weights = request.tensors[0] if request.tensors else None
                return _packed(history.grad(output, _site_from(fields.get("site")), step, weights=weights))
        except (StepNotKept, GraphError, TypeError, ValueError) as error:
            raise RemoteError(str(error)) from None
        raise RemoteError(f"the message is malformed (it asks for {str(question)[:40]!r}).")

    def _publish(self, step: int, outputs: dict[str, Tensor]) -> None:
        """This runs in the training loop, which a subscriber must neither stop nor hold up."""
        for output, value in outputs.items():
            with contextlib.suppress(zenoh.ZError):
                if output not in self._publishers:
                    topic, drop = _topic(self.name, output), zenoh.CongestionControl.DROP
                    self._publishers[output] = self._session.declare_publisher(topic, congestion_control=drop)
                if is_matched(self._publishers[output]):
                    self._publishers[output].put(self._encoded(step, output, value))

    def _encoded(self, step: int, output: str, value: Tensor) -> bytes:
        try:
            return wire.encode(Message({"step": step}, [value]), self.max_bytes)
        except (RemoteError, TypeError) as error:
            return self._failure(f'"{output}" of step {step} was not sent: {error}')


def _topic(name: str, output: str) -> str:
    return session.key(name, f"outputs/x{output.encode().hex()}")  # a key gives meaning to several characters


def _packed(answer: Tensor | dict[str, Tensor | None] | None) -> Message:
    several = isinstance(answer, dict)
    found = answer if isinstance(answer, dict) else {"": answer}
    tensors = {name: tensor.to_dense() for name, tensor in found.items() if tensor is not None}
    return Message({"several": several, "names": list(found), "present": list(tensors)}, list(tensors.values()))


def _site_to(site: Site | str | int) -> Any:
    if not isinstance(site, Site):
        return site
    selectors = [listed(selector) for selector in site.selectors]
    if not all(isinstance(one, str) for selector in selectors for one in selector):
        raise TypeError(f'{site} cannot be sent, as no code travels. Select by path, as in after("fc*").')
    return {"kind": site.kind, "selectors": selectors, "backward": site.backward}


def _site_from(given: Any) -> Any:
    match given:
        case str() | int():
            return given
        case {"kind": str(kind), "selectors": list(selectors), "backward": bool(backward)} if len(
            selectors
        ) == _SELECTORS.get(kind) and all(
            isinstance(one, list) and all(isinstance(path, str) for path in one) for one in selectors
        ):
            return Site(kind, tuple(selectors), backward)
    raise RemoteError("the message is malformed (its site is neither a name nor a kind with paths).")


class RemoteHistory(session.Closing):
    """Ask a network in another process for its values and gradients, with the questions of a `History`.

    The other process offers its history with `serve_history`. No code travels, so sites must select by path, as in
    `ann.after("fc*")`. Call `close()` when done, or use it in a `with` block.

    Args:
        name: The name that the server was given.
        connect: Where the server listens, as "tcp/HOST:PORT". "tls" or "quic" may stand for "tcp".
        timeout: The seconds that one question may take, connecting included.
        config: Zenoh settings, such as TLS and authentication: a dict, or the path of a JSON5 file.
        max_bytes: The largest request or reply, in bytes. It must be at least 1024.

    Raises:
        ValueError: A setting is not valid.
        RemoteError: A question is refused, as for a step that is gone. It is a `NoReplyError` if the server does not
            answer in time.

    Example:
        >>> x = torch.ones(1, 2)
        >>> net = ann.record(nn.Sequential(nn.ReLU()), x)
        >>> history = ann.analysis.History(net)
        >>> server = ann.remote.serve_history(history, "run", listen="tcp/127.0.0.1:0")
        >>> y = net(3 * x)
        >>> with history, server, ann.remote.RemoteHistory("run", server.endpoint) as remote:
        ...     remote.value(ann.after("0"))
        tensor([[3., 3.]])
    """

    def __init__(
        self,
        name: str,
        connect: str = session.LOOPBACK,
        *,
        timeout: float = 10.0,
        config: session.Config = None,
        max_bytes: int = wire.MAX_BYTES,
    ) -> None:
        self._client = Client("network", name, connect, timeout, config, max_bytes)
        self._subscriptions: list[Subscription] = []

    @property
    def steps(self) -> list[int]:
        """The numbers of the steps that are kept."""
        return self._list("steps", None)

    def inputs(self, step: int | None = None) -> list[str]:
        """List the network's inputs in one step.

        Args:
            step: The number of a step that is kept. None is the latest, and a negative one counts back from there.

        Returns:
            Their names.

        Raises:
            RemoteError: The step is not kept, or the server does not answer.
        """
        return self._list("inputs", step)

    def outputs(self, step: int | None = None) -> list[str]:
        """List the network's outputs in one step.

        Args:
            step: The number of a step that is kept. None is the latest, and a negative one counts back from there.

        Returns:
            Their names.

        Raises:
            RemoteError: The step is not kept, or the server does not answer.
        """
        return self._list("outputs", step)

    def sites(self, step: int | None = None) -> list[str]:
        """List the sites that can be asked about in one step.

        Args:
            step: The number of a step that is kept. None is the latest, and a negative one counts back from there.

        Returns:
            Their names, such as "after(fc1)".

        Raises:
            RemoteError: The step is not kept, or the server does not answer.
        """
        return self._list("sites", step)

    def value(self, site: Site | str, step: int | None = None) -> Any:
        """Get the tensor that passed a site in one step.

        Args:
            site: A site that selects by path, or the name of an input, an output or a parameter.
            step: The number of a step that is kept. None is the latest, and a negative one counts back from there.

        Returns:
            A CPU tensor. If the site matches several, a dict of them by node name.

        Raises:
            TypeError: The site selects by something other than paths.
            RemoteError: The site is unknown, the step is not kept, or the server does not answer.
        """
        return self._tensors(Message({"ask": "value", "site": _site_to(site), "step": step}))

    def grad(
        self, output: str | int, wrt: Site | str | int, step: int | None = None, *, weights: Tensor | None = None
    ) -> Any:
        """Get the gradient of `(weights * output).sum()` in one step, with the network's own rules and effects.

        Args:
            output: The name or position of an output. "loss" stands for what the step's own backward pass sent back.
            wrt: What to differentiate with respect to: an input, a parameter, or a site that selects by path.
            step: The number of a step that is kept. None is the latest, and a negative one counts back from there.
            weights: A factor for each element of the output. None counts each once.

        Returns:
            A CPU tensor, or None if no gradient arrives. If `wrt` matches several, a dict of them by node name.

        Raises:
            TypeError: The site selects by something other than paths.
            RemoteError: The output or site is unknown, the step is not kept, or the server does not answer.
        """
        fields = {"ask": "grad", "output": output, "site": _site_to(wrt), "step": step}
        return self._tensors(Message(fields, [] if weights is None else [weights]))

    def subscribe(self, output: str, callback: Callable[[int, Tensor], object]) -> Subscription:
        """Receive one output of each later step, without asking for it.

        Args:
            output: The name of an output.
            callback: Called as `callback(step, value)`, on another thread. A slow one misses steps, so that it never
                holds up training.

        Returns:
            The subscription. Its `close()` ends it, and so does closing this object.

        Raises:
            RemoteError: The latest step has no such output, or the server does not answer.
        """
        if self.steps and output not in (known := self.outputs()):
            raise RemoteError(f"The {self._client} has no output {output!r}. It has: {', '.join(known)}.")
        self._subscriptions.append(Subscription(copy.copy(self._client), output, callback))
        return self._subscriptions[-1]

    def close(self) -> None:
        """End all subscriptions, and drop the connection. Another question opens a new one."""
        while self._subscriptions:
            self._subscriptions.pop().close()
        self._client.close()

    def _ask(self, request: Message) -> Message:
        return self._client.send(self._client.pack(request))

    def _list(self, question: str, step: int | None) -> list[Any]:
        if not isinstance(answer := self._ask(Message({"ask": question, "step": step})).fields.get("list"), list):
            raise RemoteError(f"The reply of the {self._client} is malformed (it holds no list).")
        return list(answer)

    def _tensors(self, request: Message) -> Any:
        fields, tensors = self._ask(request)
        try:
            found = dict.fromkeys(fields["names"]) | dict(zip(fields["present"], tensors, strict=True))
            return found if fields["several"] else found[""]
        except (KeyError, TypeError, ValueError):
            raise RemoteError(f"The reply of the {self._client} is malformed (names and tensors differ).") from None


class Subscription(session.Closing):
    """The stream of one output, from `RemoteHistory.subscribe`.

    It has a connection of its own, so that a question which times out does not end it.
    """

    def __init__(self, client: Client, output: str, callback: Callable[[int, Tensor], object]) -> None:
        def receive(sample: zenoh.Sample) -> None:
            try:
                fields, (value,) = client.unpack(sample.payload)
                callback(fields["step"], value)
            except Exception:
                _log.exception('A value of "%s" from the %s was lost.', output, client)

        self._client = client
        link = client.link(time.monotonic() + client.timeout)
        self._subscriber = link.session.declare_subscriber(_topic(client.name, output), receive)
        client.send(client.pack(Message({"ask": "steps"})))  # once this is answered, the server knows of us

    def close(self) -> None:
        """Stop receiving values."""
        with contextlib.suppress(zenoh.ZError):  # it is closed already
            self._subscriber.undeclare()
        self._client.close()
