"""The JAX engine: it converts cells to the inputs of the package `sgdsweep_jax`, and runs them."""
