"""Keep one broken TLS connection from breaking the other connections of its thread.

CPython leaves a socket error in OpenSSL's per-thread error queue, and then raises it again on
healthy sockets (https://github.com/python/cpython/issues/148594). Dask serves all its connections
from one thread, so the first worker to exit would disconnect the whole cluster.
"""

import contextlib
import functools
import ssl
from collections.abc import Callable
from typing import Any


@functools.cache
def isolate_tls_errors() -> None:
    """Make this process's TLS sockets clear OpenSSL's error queue after a socket error."""
    for name in "do_handshake", "read", "send", "write":
        setattr(ssl.SSLSocket, name, _clear_queue_on_error(getattr(ssl.SSLSocket, name)))


def _clear_queue_on_error(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except ssl.SSLError:
            raise  # CPython has cleared the queue
        except OSError:
            with contextlib.suppress(ssl.SSLError):  # this failure clears the queue
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")
            raise

    return wrapper
