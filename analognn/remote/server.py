"""Answer requests under a name, one at a time, whatever they hold."""

from __future__ import annotations

import atexit
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Self

import zenoh
from zenoh.handlers import Callback

from analognn.remote import session, wire
from analognn.remote.errors import RemoteError
from analognn.remote.wire import Message

MAX_WAITING = 32

_log = logging.getLogger("analognn.remote")


class Server(session.Closing):
    """A running server, from `serve` or `serve_history`. Call `close()` when done, or use it in a `with` block.

    Attributes:
        name: What clients call it.
        endpoint: The address at which it listens, for a client's `connect`.
    """

    def __init__(
        self,
        kind: str,
        handle: Callable[[Message], Message],
        name: str,
        listen: str,
        config: session.Config,
        max_bytes: int,
        public: bool,
    ) -> None:
        session.check_name(name)
        session.check_number("max_bytes", max_bytes, 1024, whole=True)
        self.name, self.max_bytes, self._handle = name, max_bytes, handle
        self._waiting: queue.SimpleQueue[tuple[zenoh.Query, float] | None] = queue.SimpleQueue()
        self._closed = False
        self._thread: threading.Thread | None = None
        try:
            self.endpoint = session.listening_endpoint(listen, public)
            self._session = zenoh.open(session.server_config(self.endpoint, config, max_bytes))
        except (zenoh.ZError, OSError) as error:
            raise ValueError(f'Cannot listen on "{listen}": {session.reason(error)}') from None
        about = wire.encode(Message({"kind": kind, "max_bytes": max_bytes}), max_bytes)
        # These two run on Zenoh's own threads, so they only hand over. To a client, "about" means that all is ready.
        self._queryables = [
            self._session.declare_queryable(session.key(name, topic), Callback(callback, indirect=False))
            for topic, callback in (("call", self._receive), ("about", lambda query: _reply(query, about)))
        ]
        atexit.register(self.close)

    def close(self) -> None:
        """Let a running call finish, drop those that wait, and free the port."""
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        self._waiting.put(None)
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()
        session.close(self._session)

    def _start(self) -> Self:
        self._thread = threading.Thread(target=self._work, name=f"analognn.remote {self.name}", daemon=True)
        self._thread.start()
        return self

    def _receive(self, query: zenoh.Query) -> None:
        if self._waiting.qsize() < MAX_WAITING:
            self._waiting.put((query, time.monotonic()))
        else:
            _reply(query, self._failure(f"{MAX_WAITING} calls are waiting already. Use fewer clients at once."))

    def _work(self) -> None:
        while not self._closed:
            try:
                item = self._waiting.get(timeout=0.5)  # a signal that another thread took does not wake this one
            except queue.Empty:
                continue
            if item is not None:
                query, arrival = item
                _reply(query, self._answer(query.payload, arrival))

    def _answer(self, payload: zenoh.ZBytes | None, arrival: float) -> bytes:
        try:
            wire.check_size(len(payload or b""), self.max_bytes)
            request = wire.decode(payload.to_bytes() if payload else b"")
            timeout, limit = request.fields.get("timeout", 1e9), request.fields.get("max_bytes", self.max_bytes)
            if not isinstance(timeout, int | float) or not isinstance(limit, int):
                raise RemoteError('the message is malformed ("timeout" and "max_bytes" must be numbers).')
            if time.monotonic() - arrival > timeout:
                raise RemoteError("the call was dropped, because it waited for longer than its time-out.")
            return wire.encode(self._handle(request), min(limit, self.max_bytes))
        except RemoteError as error:
            _log.warning('"%s" refused a call: %s', self.name, error)
            return self._failure(str(error))
        except (Exception, SystemExit) as error:
            _log.exception('A call to "%s" failed.', self.name)
            return self._failure(f"it raised {type(error).__name__}: {error}")

    def _failure(self, text: str) -> bytes:
        return wire.encode(Message({"error": text[:2000]}), wire.MAX_BYTES)


def _reply(query: zenoh.Query, data: bytes) -> None:
    with contextlib.suppress(zenoh.ZError), query:  # the client may be gone
        query.reply(query.key_expr, data)
