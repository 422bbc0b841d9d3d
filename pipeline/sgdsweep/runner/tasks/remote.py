"""The entry point of every task. It imports little, since the scheduler imports it too."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from distributed import get_worker
from threadpoolctl import threadpool_limits

from sgdsweep.cancellation import use_cancellation_check
from sgdsweep.runner.dask_internals import raise_if_task_cancelled
from sgdsweep.runner.tasks.tls import isolate_tls_errors
from sgdsweep.runner.tasks.transport import Payload, unpack
from sgdsweep.version import get_fingerprint


class RemoteCall(Payload):
    """The callable of a task, which calls `function(context, *arguments, *results)`.

    The driver pickles the function and its arguments itself, so that the version is checked first.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        super().__init__((function, *arguments))
        self._version = get_fingerprint()

    def __call__(self, context: Payload, *results: Any) -> Any:
        if (version := get_fingerprint()) != self._version:
            raise RuntimeError(f"this worker has sgdsweep {version}, the driver {self._version}")
        function, *arguments = unpack(self.packed)
        with contextlib.suppress(ValueError):  # without a cluster there is no worker
            if get_worker().address.startswith("tls://"):
                isolate_tls_errors()
        _use_one_blas_thread(threading.get_ident(), len(sys.modules))
        with use_cancellation_check(raise_if_task_cancelled):
            return function(_load_context(context), *arguments, *results)


@functools.lru_cache(maxsize=2)
def _load_context(context: Payload) -> Any:
    return unpack(context.packed)


@functools.lru_cache(maxsize=256)
def _use_one_blas_thread(thread: int, modules: int) -> None:
    """Limit BLAS to one thread. More would compete with the workers, and change the rounding.

    This takes milliseconds, so it is repeated only in another thread or after further imports.
    """
    threadpool_limits(1)
