"""Trials on isotropic Gaussian features, at a cost that is free of d.

If H = λI and the optimizer commutes with rotations, a run can be followed in any orthonormal basis.
Take one whose first vectors span the teacher and all of the state. The part of a batch gradient
outside that span has rank at most min(B, K), and by symmetry it can be put on the next basis
vectors, with a Wishart factor as its coordinates. So a run needs only a few rows, and a QR
factorisation frees the added rows every few updates. The Gram matrices have their exact law.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdsweep_jax.dynamics import CellValues, TrialValues, WeightDynamics, WeightState
from sgdsweep_jax.interfaces import GradientSource, Model
from sgdsweep_jax.laws import factor_columns
from sgdsweep_jax.problem import Parameters, Problem
from sgdsweep_jax.pytrees import pytree_dataclass, static_field
from sgdsweep_jax.random import MANY_DEGREES, Stream, draw_normals, draw_wishart_factor
from sgdsweep_jax.sources import differentiate_fields, get_field_columns, multiply

_MIN_SPARE_ROW_COUNT = 8
_MAX_GRAM_SCHMIDT_SIZE = 128


def _triangularize(columns: Array) -> Array:
    """Return the triangular factor of `columns`, which has at least as many rows as columns.

    For a small matrix, modified Gram–Schmidt is faster than a call of LAPACK, and as stable.
    """
    if columns.size > _MAX_GRAM_SCHMIDT_SIZE:
        return factor_columns(columns)[1]
    rows = []
    for index in range(columns.shape[1]):
        products = jnp.sum(columns[:, :1] * columns, axis=0)
        inverse_norm = jnp.where(products[0] > 0, jax.lax.rsqrt(products[0]), 0)
        row = products * inverse_norm
        columns = columns[:, 1:] - columns[:, :1] * (row[1:] * inverse_norm)
        rows.append(jnp.pad(row, (index, 0)))
    return jnp.stack(rows)


class GramLayout(NamedTuple):
    """How the rows of a run are used."""

    span_size: int  # the rows that span the teacher and the state after a factorisation
    slot_size: int  # the further rows that each update takes
    period: int  # the number of updates between factorisations

    @property
    def row_count(self) -> int:
        return self.span_size + self.slot_size * self.period

    def is_cheaper(self, d: int) -> bool:
        """Return whether these rows and their factorisations cost less than all `d` rows."""
        return d > 2 * self.row_count


def plan_layout(
    teacher_width: int, width: int, matrix_count: int, max_batch_size: int
) -> GramLayout:
    """Return the layout for a state of `matrix_count` matrices of `width` columns."""
    slot_size = min(max_batch_size, width)
    # Each spare row costs B normals an update, so a large batch has as few as possible.
    period = max(_MIN_SPARE_ROW_COUNT, width) // slot_size if max_batch_size <= width else 1
    return GramLayout(teacher_width + matrix_count * width, slot_size, period)


@pytree_dataclass
class GramSource(GradientSource):
    """The batch gradient in the rows of `layout`, for `d` true features and K = `width`."""

    d: Any
    layout: GramLayout = static_field()
    width: int = static_field()
    batch_size: int = static_field()
    has_many_degrees: bool = static_field()  # see `draw_wishart_factor`

    def draw(self, stream: Stream, problem: Problem, model: Model) -> tuple[Array, Any, Any]:
        inside_stream, outside_stream, noise_stream = stream.split(3)
        span_size, slot_size, period = self.layout
        used_count = span_size + slot_size * (jnp.asarray(stream.update_index, int) % period)
        used_count, rows = jnp.minimum(used_count, self.d), jnp.arange(self.layout.row_count)
        normals = draw_normals(inside_stream, (self.batch_size, len(rows) - slot_size))
        inside = jnp.where(rows < used_count, jnp.pad(normals, ((0, 0), (0, slot_size))), 0)
        rank = min(self.batch_size, self.width)
        factor = draw_wishart_factor(
            outside_stream, rank, self.d - used_count, has_many_degrees=self.has_many_degrees
        )
        is_new_row = rows == used_count + jnp.arange(rank)[:, None]
        outside = jnp.sum(jnp.where(is_new_row, factor[:, :, None], 0), axis=1)
        noise = model.draw_noise(noise_stream, self.batch_size)
        if rank == self.batch_size:  # the factor's rows are then the samples' other coordinates
            return inside + outside, None, noise
        return inside, outside, noise

    def compute_gradient(
        self, draws: Any, problem: Problem, model: Model, parameters: Parameters
    ) -> tuple[Array, Parameters]:
        samples, outside, noise = draws
        columns = get_field_columns(problem, model, parameters)
        fields = multiply(samples, columns, allow_single=False)
        loss, (slopes, extra) = differentiate_fields(model, fields, noise, parameters)
        gradient = multiply(samples.T, slopes, allow_single=False)
        if outside is not None:
            gradient += multiply(outside.T, _triangularize(slopes), allow_single=False)
        return loss, Parameters(problem.unwhiten(gradient), extra)


def create_gram_source(d: int, layout: GramLayout, width: int, batch_size: int) -> GramSource:
    """Return the source for one batch size. One compiled program serves all large `d`."""
    return GramSource(d, layout, width, batch_size, d - layout.row_count >= MANY_DEGREES)


def reduce_trial(trial: TrialValues, row_count: int) -> TrialValues:
    """Return `trial` on `row_count` basis vectors, which first span W* and then W."""
    factor: Any = np.linalg.qr(
        np.hstack([trial.teacher, trial.initial_parameters.weights]), mode="r"
    )
    factor *= np.where(np.diag(factor) < 0, -1, 1)[:, None]
    factor = np.pad(factor, ((0, row_count - len(factor)), (0, 0)))
    teacher, weights = np.hsplit(factor, [trial.teacher.shape[1]])
    return TrialValues(
        teacher, trial.initial_parameters._replace(weights=weights), trial.fixed_extra
    )


@pytree_dataclass
class GramDynamics(WeightDynamics):
    """`WeightDynamics` on the rows of `reduce_trial`, with a `GramSource` of `layout`."""

    layout: GramLayout = static_field(GramLayout(0, 0, 0))

    @property
    def period(self) -> int:
        return self.layout.period

    def compress(self, state: WeightState, trial: TrialValues, cell: CellValues) -> WeightState:
        """Rotate the rows below the teacher's, so that the spare rows of `state` are 0."""
        shape, teacher_width = state.parameters.weights.shape, trial.teacher.shape[1]
        leaves, structure = jax.tree.flatten(state)
        # The optimizer's state of a vector model has no axis of columns. A readout is smaller.
        indices = [index for index, leaf in enumerate(leaves) if leaf.size == math.prod(shape)]
        columns = jnp.hstack([leaves[index].reshape(shape) for index in indices])
        factor = _triangularize(columns[teacher_width:])
        padding = (0, shape[0] - teacher_width - len(factor)), (0, 0)
        columns = jnp.pad(jnp.vstack([columns[:teacher_width], factor]), padding)
        for index, matrix in zip(indices, jnp.hsplit(columns, len(indices)), strict=True):
            leaves[index] = matrix.reshape(leaves[index].shape)
        return jax.tree.unflatten(structure, leaves)  # type: ignore[no-any-return]
