"""The mean field of SGD on a weight matrix: one update of its order parameters.

The eigenvalues are grouped into levels. In each level, the teacher's rows span at most M
directions. The state holds the student's coordinates along those, and the Gram matrix of the rest
of its rows. Both are small near the teacher, so a small risk keeps its digits. For H = I and
d → ∞ these are the equations of Saad and Solla (1995).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpy.typing import NDArray

from sgdsweep_jax.dynamics import TrialValues
from sgdsweep_jax.interfaces import Model
from sgdsweep_jax.moments import compute_moments
from sgdsweep_jax.observables import Observable, Snapshot
from sgdsweep_jax.problem import Parameters, Problem

# The risk below which a solver no longer controls the relative error.
MIN_CONTROLLED_RISK = 1e-16


class LevelSpectrum(NamedTuple):
    """L levels of equal eigenvalues, and the teacher in each."""

    eigenvalues: Any  # (L,)
    counts: Any  # (L,)
    teacher: Any  # (L, M, M): the triangular factor of each level's rows of W*


class OrderParameters(NamedTuple):
    """The student in each level."""

    along: Any  # (L, M, K): its coordinates in the basis of `LevelSpectrum.teacher`
    across: Any  # (L, K, K): the Gram matrix of the rest of its rows
    extra: Any = None  # as in `Parameters`


class Start(NamedTuple):
    """One initial condition, with its model and its teacher."""

    model: Model
    spectrum: LevelSpectrum
    state: OrderParameters
    is_extra_trained: Any = True


def build_start(model: Model, eigenvalues: Any, groups: Sequence[Any], trial: TrialValues) -> Start:
    """Return the order parameters of `trial`, whose rows are in the eigenbasis.

    `groups` holds the row indices of each level.
    """
    (weights, extra), levels = trial.complete(trial.initial_parameters), []
    for rows in groups:
        basis, factor = np.linalg.qr(trial.teacher[rows])
        student = np.asarray(weights[rows])
        along = basis.T @ student
        rest, padding = student - basis @ along, ((0, factor.shape[1] - len(factor)), (0, 0))
        teacher, along = np.pad(factor, padding), np.pad(along, padding)
        levels.append((eigenvalues[rows].mean(), float(rows.size), teacher, along, rest.T @ rest))
    *spectrum, along, across = map(np.array, zip(*levels, strict=True))
    state = OrderParameters(along, across, extra)
    return Start(model, LevelSpectrum(*spectrum), state, trial.fixed_extra is None)


def build_small_problem(
    spectrum: LevelSpectrum, state: OrderParameters
) -> tuple[Problem, Parameters]:
    """Return a problem of L·M + K rows with the same WᵀHW, WᵀHW*, W*ᵀHW* and WᵀW*."""
    teacher_width, width = state.along.shape[1:]
    values, vectors = jnp.linalg.eigh(jnp.einsum("l,lij->ij", spectrum.eigenvalues, state.across))
    # The symmetric root is continuous in the state, and so are quadratures over its fields.
    root = vectors * jnp.sqrt(jnp.maximum(values, 0)) @ vectors.T
    problem = Problem(
        jnp.append(jnp.repeat(spectrum.eigenvalues, teacher_width), jnp.ones(width)),
        jnp.pad(spectrum.teacher.reshape(-1, teacher_width), ((0, width), (0, 0))),
    )
    return problem, Parameters(jnp.vstack([state.along.reshape(-1, width), root]), state.extra)


def _compute_square_norms(state: OrderParameters) -> Array:
    return jnp.sum(state.along**2, axis=(0, 1)) + jnp.einsum("lkk->k", state.across)


def _scale_columns(state: OrderParameters, excess: Array) -> OrderParameters:
    """Return the change of `state` when the columns of W are multiplied by 1 + `excess`."""
    pairs = excess[:, None] + excess + jnp.outer(excess, excess)
    return OrderParameters(
        state.along * excess, state.across * pairs, jax.tree.map(jnp.zeros_like, state.extra)
    )


def project_state(model: Model, state: OrderParameters) -> OrderParameters:
    """Return `state` after `model.project`."""
    if not model.unit_norm:
        return state
    change = _scale_columns(state, _compute_square_norms(state) ** -0.5 - 1)
    return jax.tree.map(jnp.add, state, change)  # type: ignore[no-any-return]


def compute_increment(
    start: Start, step_size: Array, batch_size: Array, weight_decay: Array
) -> tuple[OrderParameters, Array]:
    """Return the mean change of `start.state` in one update of SGD, and the risk before it.

    The change is computed as such, and not as a difference of states, so it keeps its digits at a
    small `step_size`.
    """
    model, spectrum, state, is_extra_trained = start
    state = project_state(model, state)
    problem, parameters = build_small_problem(spectrum, state)
    risk, width = model.compute_risk(problem, parameters), state.along.shape[2]
    parameters = model.attach_offsets(problem, parameters)
    columns = problem.whiten(jnp.hstack([problem.teacher, parameters.weights]))
    moments = compute_moments(model, columns, width, parameters.extra)
    gradient = Parameters(problem.unwhiten(columns @ moments.drift), moments.extra_gradient)
    gradient = model.detach_offsets(problem, gradient)

    eigenvalues = spectrum.eigenvalues[:, None, None]
    rates = step_size * (eigenvalues * moments.drift[-width:] + weight_decay * jnp.eye(width))
    contraction = jnp.sum(state.across[..., None] * rates[:, None], axis=2)
    across = jnp.sum(rates[..., None] * contraction[:, :, None], axis=1) - contraction
    across -= contraction.mT
    noise_scale = step_size**2 / batch_size * spectrum.counts[:, None, None]
    across += noise_scale * eigenvalues * moments.noise
    along, extra = jax.tree.map(
        lambda slope, value: -step_size * (slope + weight_decay * value),
        (gradient.weights[:-width].reshape(state.along.shape), gradient.extra),
        (state.along, state.extra),
    )
    extra = jax.tree.map(lambda leaf: is_extra_trained * leaf, extra)
    change = OrderParameters(along, (across + across.mT) / 2, extra)
    if model.unit_norm:
        growth = _compute_square_norms(change) + 2 * jnp.sum(state.along * along, axis=(0, 1))
        moved = jax.tree.map(jnp.add, state, change)
        correction = _scale_columns(moved, jnp.expm1(-jnp.log1p(growth) / 2))
        change = jax.tree.map(jnp.add, change, correction)
    return change, risk


def compute_error_scales(
    spectrum: LevelSpectrum, state: OrderParameters, risk: Array
) -> OrderParameters:
    """Return, for each entry of `state`, about the change that would alter `risk` by its size."""
    risk = jnp.clip(risk, MIN_CONTROLLED_RISK)
    # A level of eigenvalue 0 still enters the norms, and the offsets of a mixture.
    eigenvalues = spectrum.eigenvalues
    eigenvalues = jnp.where(eigenvalues > 0, eigenvalues, eigenvalues.max())[:, None, None]
    return OrderParameters(
        jnp.broadcast_to(jnp.sqrt(risk / eigenvalues), state.along.shape),
        jnp.broadcast_to(risk / eigenvalues, state.across.shape),
        jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.sqrt(risk)), state.extra),
    )


class OrderParameterSystem:
    """The recursions from several starts of one shape, on one flat NumPy vector.

    Use it inside `jax.enable_x64()`.

    Attributes:
        initial_state: The flat vector before the first update.
    """

    def __init__(self, starts: Sequence[Start]) -> None:
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *starts)
        self.initial_state = np.concatenate([x.ravel() for x in jax.tree.leaves(stacked.state)])
        # A flat list of leaves is several times faster to dispatch than the pytree.
        self._leaves, self._structure = jax.tree.flatten(jax.device_put(stacked))

    def evaluate(
        self, state: NDArray[np.float64], coefficients: NDArray[np.float64]
    ) -> tuple[NDArray[np.float64], NDArray[np.float64], float]:
        """Return the increment of `state`, its error scales, and the mean risk over the starts.

        `coefficients` holds the step size, the batch size and the weight decay.
        """
        inputs = np.concatenate([state, coefficients])
        result = np.asarray(_evaluate(self._structure, inputs, *self._leaves))
        return result[: state.size], result[state.size : -1], float(result[-1])

    def observe(self, state: NDArray[np.float64], observable: Observable) -> NDArray[np.float64]:
        """Return each start's value of an `observable` that is a function of the overlaps."""
        return np.asarray(_observe(self._structure, observable, state, *self._leaves))


def _restore_starts(structure: Any, state: Array, leaves: Sequence[Array]) -> Start:
    starts: Start = jax.tree.unflatten(structure, leaves)
    return starts._replace(state=ravel_pytree(starts.state)[1](state))


# The matrices are so small that a thread pool only delays their products.
@jax.jit(static_argnums=0, compiler_options={"xla_cpu_multi_thread_eigen": False})
def _evaluate(structure: Any, inputs: Array, *leaves: Array) -> Array:
    def evaluate(start: Start) -> tuple[OrderParameters, OrderParameters, Array]:
        increment, risk = compute_increment(start, *inputs[-3:])
        return increment, compute_error_scales(start.spectrum, start.state, risk), risk

    increment, scales, risks = jax.vmap(evaluate)(_restore_starts(structure, inputs[:-3], leaves))
    return ravel_pytree((increment, scales, risks.mean()))[0]


@jax.jit(static_argnums=(0, 1))
def _observe(structure: Any, observable: Observable, state: Array, *leaves: Array) -> Array:
    def observe(start: Start) -> Array:
        state = project_state(start.model, start.state)
        problem, parameters = build_small_problem(start.spectrum, state)
        return observable(Snapshot(problem, start.model, parameters))

    return jax.vmap(observe)(_restore_starts(structure, state, leaves))
