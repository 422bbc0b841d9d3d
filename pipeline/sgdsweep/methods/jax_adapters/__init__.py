"""Convert models and optimizers to their forms in `sgdsweep_jax`, for engines and predictors."""
