"""JAX kernels that run trials of any model under any optimizer, on a CPU or a GPU.

The package needs only JAX, Optax and NumPy, and also runs on Python 3.12, so that it can be tested
on a GPU host by itself. It imports nothing from `sgdsweep`.

- `driver.run_trials` advances a `Dynamics` in short calls, and records its observables.
- `dynamics.WeightDynamics` joins a `Model`, a `GradientSource` and an `Optimizer`.
- `random` is the counter-based generator from which the sources draw.

Every method describes one run, which is one trial in one cell. The driver vectorises them.
"""
