"""Stability limits of the step size, and the stationary state below them."""
