"""The device that a worker uses, and the cache of compiled programs."""

import functools
import os
from pathlib import Path
from typing import Any

import jax

from sgdsweep.errors import InputError
from sgdsweep_jax.devices import find_gpu, get_single_threaded_cpu

_MAX_CACHE_BYTES = 2**30


def select_device(name: str) -> Any:
    """Return the JAX device for `name`, which is "auto", "cpu" or "gpu".

    Raises:
        InputError: If `name` is "gpu", and this process has none.
    """
    _enable_compilation_cache()
    gpu = None if name == "cpu" else find_gpu()
    if name == "gpu" and gpu is None:
        raise InputError('JAX finds no GPU; install sgdsweep[cuda], or use the device "auto"')
    return gpu or get_single_threaded_cpu()


@functools.cache
def _enable_compilation_cache() -> None:
    """Keep compiled programs on disk, unless the user has configured JAX's cache."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    try:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        (directory := root / "sgdsweep" / "jax").mkdir(0o700, parents=True, exist_ok=True)
    except OSError, RuntimeError:  # without a home directory, each process compiles for itself
        return
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
