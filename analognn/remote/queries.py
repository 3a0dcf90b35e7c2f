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
    """Answer a `RemoteHistory` from a background thread, until the result is closed. The rest is as for `serve`."""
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
    """The `History` that `serve_history` offers as `name`, with the same questions. Sites must select by path.

    The other arguments are those of `RemoteDevice`. Any refusal, such as of a step that is gone, is a `RemoteError`.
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
        return self._list("steps", None)

    def inputs(self, step: int | None = None) -> list[str]:
        return self._list("inputs", step)

    def outputs(self, step: int | None = None) -> list[str]:
        return self._list("outputs", step)

    def sites(self, step: int | None = None) -> list[str]:
        return self._list("sites", step)

    def value(self, site: Site | str, step: int | None = None) -> Any:
        return self._tensors(Message({"ask": "value", "site": _site_to(site), "step": step}))

    def grad(
        self, output: str | int, wrt: Site | str | int, step: int | None = None, *, weights: Tensor | None = None
    ) -> Any:
        fields = {"ask": "grad", "output": output, "site": _site_to(wrt), "step": step}
        return self._tensors(Message(fields, [] if weights is None else [weights]))

    def subscribe(self, output: str, callback: Callable[[int, Tensor], object]) -> Subscription:
        """Call `callback(step, value)` on another thread for each later step. A slow one misses steps."""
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
    """It has a connection of its own, so that a question which times out does not end it."""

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
        with contextlib.suppress(zenoh.ZError):  # it is closed already
            self._subscriber.undeclare()
        self._client.close()
