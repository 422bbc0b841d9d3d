"""The devices that trials run on."""

import functools
import os
import threading
from typing import Any

import jax
from jaxlib import xla_client

_THREAD_COUNT_VARIABLE = "PJRT_NPROC"
_creation_lock = threading.Lock()


def get_single_threaded_cpu() -> Any:
    """Return a CPU device that computes in the calling thread alone.

    JAX's own CPU client spreads each call over every core, whatever the number of workers. This
    one is separate, so the settings of a user's own JAX code stay as they are.
    """
    with _creation_lock:
        return _create_cpu_client().devices()[0]


@functools.cache
def _create_cpu_client() -> Any:
    previous = os.environ.get(_THREAD_COUNT_VARIABLE)
    os.environ[_THREAD_COUNT_VARIABLE] = "1"
    try:
        return xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    finally:
        del os.environ[_THREAD_COUNT_VARIABLE]
        if previous is not None:
            os.environ[_THREAD_COUNT_VARIABLE] = previous


def find_gpu() -> Any:
    """Return the first GPU that JAX can use, or None."""
    # By default JAX takes 75% of the memory at once, which leaves none for other workers.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with _creation_lock:
        try:
            return jax.devices("gpu")[0]
        except RuntimeError:
            return None
