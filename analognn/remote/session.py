"""Zenoh sessions that talk to the one endpoint that they were given, and look for nobody."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import math
import os
import re
import socket
from collections.abc import Mapping
from typing import Any, Self

import zenoh

LOOPBACK = "tcp/127.0.0.1:7447"
Config = Mapping[str, Any] | str | os.PathLike[str] | None

_ENDPOINT = re.compile(r"(tcp|tls|quic)/(\[[0-9A-Fa-f:.]+\]|[\w.-]+):([0-9]{1,5})")
_MAX_CONFIG_BYTES = 2**20


class Closing:
    """Something that a `with` block closes at its end."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def key(name: str, topic: str) -> str:
    return f"analognn/{name}/{topic}"


def check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", name):
        raise ValueError(f'{name!r} cannot be a name. Use letters, digits, "_", "-" and ".", as in "lab/chip-1".')


def check_number(name: str, value: Any, least: float, *, whole: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, int if whole else int | float) or not least <= value < math.inf:
        raise ValueError(f"{name}={value!r} must be a {'whole' if whole else 'finite'} number of at least {least}.")


def parse_endpoint(endpoint: str) -> tuple[str, str, int]:
    match = _ENDPOINT.fullmatch(endpoint) if isinstance(endpoint, str) else None
    if match is None or int(match[3]) > 65535:
        raise ValueError(f'{endpoint!r} is not an endpoint. Write tcp, tls or quic, then /HOST:PORT, as "{LOOPBACK}".')
    return match[1], match[2], int(match[3])


def listening_endpoint(endpoint: str, public: bool) -> str:
    """Check that the address is allowed, and turn port 0 into a free port."""
    protocol, host, port = parse_endpoint(endpoint)
    if not public and not _is_loopback(host):
        raise ValueError(
            f'"{endpoint}" is not a loopback address, and whoever can reach it could use this server. '
            "To mean it, pass public=True (--public), best with a config that sets up TLS and authentication."
        )
    if port == 0:
        with socket.socket(socket.AF_INET6 if host.startswith("[") else socket.AF_INET) as probe:
            probe.bind((host.strip("[]"), 0))
            port = probe.getsockname()[1]
    return f"{protocol}/{host}:{port}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def server_config(endpoint: str, config: Config, max_bytes: int) -> zenoh.Config:
    return _configure(config, max_bytes, {"mode": "peer", "listen/endpoints": [endpoint], "connect/endpoints": []})


def client_config(endpoint: str, config: Config, max_bytes: int, timeout: float) -> zenoh.Config:
    settings = {
        "mode": "client",
        "listen/endpoints": [],
        "connect/endpoints": [endpoint],
        "connect/timeout_ms": 0,  # one attempt: the caller keeps the time
        "connect/exit_on_failure": True,
        "transport/unicast/open_timeout": math.ceil(timeout * 1e3),
        "transport/link/tx/queue/congestion_control/block/wait_before_close": math.ceil(timeout * 1e6),
    }
    return _configure(config, max_bytes, settings)


def _configure(config: Config, max_bytes: int, settings: dict[str, Any]) -> zenoh.Config:
    result = _load(config)
    fixed = {
        "scouting/multicast/enabled": False,
        "scouting/gossip/enabled": False,
        "transport/shared_memory/enabled": False,  # a killed process would leave its segments behind
        "transport/link/tx/queue/size/data": 16,  # with the default of two 64 kB buffers, a batch waits to be sent
        # This bounds what is buffered. The margin lets a message that is a little too large get an explanation.
        "transport/link/rx/max_message_size": max_bytes + 2**20,
    }
    for path, value in (fixed | settings).items():
        result.insert_json5(path, json.dumps(value))
    return result


def _load(config: Config) -> zenoh.Config:
    if config is None or isinstance(config, Mapping):
        label, text = "config", json.dumps(dict(config or {}), default=os.fspath)
    elif isinstance(config, str | os.PathLike):
        label, text = f'"{config}"', _read(config)
    else:
        raise TypeError(f"config must be a dict or the path of a JSON5 file, not a {type(config).__name__}.")
    try:
        return zenoh.Config.from_json5(text)
    except zenoh.ZError as error:
        raise ValueError(f"{label} is not a Zenoh configuration: {reason(error)}") from None


def _read(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
        if len(data) > _MAX_CONFIG_BYTES:
            raise ValueError(f'"{path}" is over 1 MiB, which is too large for a Zenoh configuration.')
        return data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise ValueError(f'The Zenoh configuration "{path}" cannot be read: {error}.') from None


def reason(error: Exception) -> str:
    """Zenoh's message without the places in its source."""
    return re.sub(r" at \S+\.rs:\d+\.?", "", str(error)).strip()


def close(session: zenoh.Session) -> None:
    with contextlib.suppress(zenoh.ZError):  # the other side is stuck, and there is nothing more to do about it
        session.close()
