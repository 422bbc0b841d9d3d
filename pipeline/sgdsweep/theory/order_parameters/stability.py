"""The largest step size at which a student that equals its teacher stays there."""

from collections.abc import Callable

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep_jax.order_parameters import OrderParameterSystem, Start

_PERTURBATION = 1e-6  # of the whitened weights
_TOLERANCE, _MAX_ITERATIONS = 1e-7, 2000


def compute_solution_limit(start: Start, batch_size: int) -> float:
    """Return that η, for a noiseless `start` whose state is the teacher, with a fixed readout.

    A perturbation of the Gram matrices Q changes by −η·L₁Q + η²·L₂Q in one update, where L₁Q is
    λ(AQ + QA) and L₂ keeps Q positive. So they are stable while η < 1/ρ(L₁⁻¹L₂). A perturbation
    within the teacher's span is stable while η < 2/ρ(∇²R). Call it inside `use_device`.
    """
    system, (eigenvalues, counts, _) = OrderParameterSystem([start]), start.spectrum
    along, shape = start.state.along.ravel(), start.state.across.shape
    probe = 1e-6 / eigenvalues.max()  # a step size at which terms in η² are negligible
    unit = 1 / (eigenvalues @ counts / batch_size + eigenvalues.max())  # one at which they are not
    roots: Floats = np.sqrt(np.where(eigenvalues > 0, eigenvalues, np.inf))[:, None, None]

    def compute_change(shift: Floats, across: Floats, step_size: float, batch: float) -> Floats:
        state = np.append(along + shift, across)
        return system.evaluate(state, np.array([step_size, batch, 0.0]))[0]

    def compute_across_change(whitened: Floats, step_size: float, batch: float) -> Floats:
        scale = _PERTURBATION**2 / roots**2
        change = compute_change(0 * along, scale * whitened, step_size, batch)[along.size :]
        return np.asarray(change.reshape(shape) * eigenvalues[:, None, None] / _PERTURBATION**2)

    identity = np.broadcast_to(np.eye(shape[1]), shape) / np.sqrt(len(eigenvalues))
    drift = compute_across_change(identity, probe, np.inf)[np.argmax(eigenvalues)]
    rates, vectors = np.linalg.eigh(-drift / (2 * probe * eigenvalues.max() * identity[0, 0, 0]))
    decay_rates = roots**2 * (rates[:, None] + rates)

    def apply_feedback(rotated: Floats) -> Floats:
        change = compute_across_change(vectors @ rotated @ vectors.T, unit, batch_size)
        feedback = vectors.T @ change @ vectors / decay_rates + unit * rotated * (roots < np.inf)
        return np.asarray(feedback / unit**2)

    def apply_hessian(whitened: Floats) -> Floats:
        shift, zeros = (_PERTURBATION * whitened / roots).ravel(), np.zeros(shape)
        change = compute_change(shift, zeros, probe, np.inf)[: along.size].reshape(whitened.shape)
        return np.asarray(-change * np.sqrt(eigenvalues)[:, None, None] / (probe * _PERTURBATION))

    direction = np.random.default_rng(0).standard_normal(start.state.along.shape)
    noise_limit = 1 / _find_radius(apply_feedback, identity)
    return min(noise_limit, 2 / _find_radius(apply_hessian, direction))


def _find_radius(apply: Callable[[Floats], Floats], vector: Floats) -> float:
    """Return the spectral radius of the linear map `apply`, by power iteration from `vector`."""
    radius = 0.0
    for _ in range(_MAX_ITERATIONS):
        vector = apply(vector / np.linalg.norm(vector))
        previous, radius = radius, float(np.linalg.norm(vector))
        if not abs(radius - previous) > _TOLERANCE * radius:
            break
    return radius
