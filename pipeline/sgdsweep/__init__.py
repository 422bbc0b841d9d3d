"""Sweep SGD in high dimension, beside its exact predictions."""

# The imports are lazy, so that `--help` and spec errors do not wait for Dask and Numba.
from sgdsweep.errors import InputError, RunError
lazy import sgdsweep.reduce as reduce
lazy from sgdsweep.cli.planning import plan_sweep
lazy from sgdsweep.grid.sweep import Sweep
lazy from sgdsweep.methods.array_rules import array_optimizer, wrap_optax
lazy from sgdsweep.methods.losses import loss
lazy from sgdsweep.methods.observables import observable
lazy from sgdsweep.methods.rules import linear_optimizer, optimizer
lazy from sgdsweep.results.findings import findings
lazy from sgdsweep.results.tables import table
lazy from sgdsweep.runner.api import graph, run
lazy from sgdsweep.runner.predict import predict
lazy from sgdsweep.store.reading import open

__version__ = "0.4.0"
__all__ = [
    "InputError",
    "RunError",
    "Sweep",
    "array_optimizer",
    "findings",
    "graph",
    "linear_optimizer",
    "loss",
    "observable",
    "open",
    "optimizer",
    "plan_sweep",
    "predict",
    "reduce",
    "run",
    "table",
    "wrap_optax",
]
