"""The driver for optimizers on whole arrays, which need JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.methods.cell import Method
from sgdsweep.methods.jax_adapters.optimizers import create_kernel_optimizer
from sgdsweep.methods.jax_adapters.runtime import select_device
from sgdsweep.methods.optimizers import Optimizer
from sgdsweep.theory.measured.drivers import Driver, DriverInputs
from sgdsweep_jax.driver import use_device
from sgdsweep_jax.interfaces import UpdateInputs
from sgdsweep_jax.optimizers import UpdateContext


def create_array_driver(optimizer: Optimizer, inputs: DriverInputs) -> Driver:
    """Return a driver that runs on the CPU, so that a prediction does not depend on the device."""
    kernel, device = create_kernel_optimizer(Method(optimizer)), select_device("cpu")
    with use_device(device):
        # It starts at 0, so that a rule which adapts to the distance travelled reads the weights.
        state = kernel.initialize(jnp.zeros(inputs.weights.shape)), float(inputs.first_index)
        # Weakly typed leaves would change type in the first update, and compile the loop again.
        state = jax.tree.map(lambda leaf: np.asarray(leaf), state)

    def drive(gradients: Floats, losses: Floats) -> Floats:
        nonlocal state
        with use_device(device):
            state, directions = _scan_updates(kernel, inputs, state, gradients, losses)
        return np.asarray(directions)

    return drive


@jax.jit
def _scan_updates(
    kernel: Any, inputs: DriverInputs, state: Any, gradients: Any, losses: Any
) -> Any:
    weights, eta = inputs.weights, inputs.eta

    def update(carry: Any, sample: Any) -> tuple[Any, Any]:
        (state, k), (gradient, loss) = carry, sample
        step, eigenvalues = UpdateInputs(k, eta, 1.0), jnp.asarray(inputs.eigenvalues)
        # The risk varies with the weights, so a rule that reads it counts as depending on them.
        risk = 1 + jnp.mean(weights**2)
        context = UpdateContext(step, inputs.weight_decay, loss, eigenvalues, lambda: risk)
        new_weights, state = kernel.update(weights, gradient, state, context)
        # A rule that is observed elsewhere than at its weights has no single direction.
        is_observed = jnp.all(kernel.get_observed_point(new_weights, state) == new_weights)
        return (state, k + 1), jnp.where(is_observed, (weights - new_weights) / eta, jnp.nan)

    return jax.lax.scan(update, state, (gradients, losses))
