"""What a call to another process can raise."""


class RemoteError(RuntimeError):
    """A remote call failed. Unless it is a `NoReplyError`, the same call would probably fail again.

    Example:
        >>> with ann.remote.serve(lambda x: None, "chip", listen="tcp/127.0.0.1:0") as server:
        ...     with ann.remote.RemoteDevice("chip", server.endpoint) as device:
        ...         device(torch.ones(2))
        Traceback (most recent call last):
        analognn.remote.errors.RemoteError: ... it returned NoneType, not a tensor, an array or a tuple of them.
    """


class NoReplyError(RemoteError):
    """There is no server, it took too long, or it went away. The message says whether the call was sent.

    Example:
        >>> with ann.remote.serve(torch.neg, "chip", listen="tcp/127.0.0.1:0") as server:
        ...     ann.remote.RemoteDevice("other", server.endpoint, timeout=0.2)(torch.ones(2))
        Traceback (most recent call last):
        analognn.remote.errors.NoReplyError: Found no device "other" ... so nothing was sent...
    """
