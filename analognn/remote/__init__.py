"""Devices and running networks in other processes, over Zenoh."""

try:
    import zenoh  # noqa: F401
except ImportError as error:
    raise ImportError(
        f'analognn.remote needs {error.name}, an extra. In the folder of analognn, run: pip install ".[remote]"'
    ) from error

from analognn.remote.device import RemoteDevice, serve, serve_forever
from analognn.remote.errors import NoReplyError, RemoteError
from analognn.remote.layer import RemoteLayer
from analognn.remote.queries import RemoteHistory, serve_history
from analognn.remote.twin import fit_twin

__all__ = [
    "NoReplyError",
    "RemoteDevice",
    "RemoteError",
    "RemoteHistory",
    "RemoteLayer",
    "fit_twin",
    "serve",
    "serve_forever",
    "serve_history",
]
