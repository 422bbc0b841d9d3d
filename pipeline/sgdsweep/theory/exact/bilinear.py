"""The exact mean of the bilinear model under plain SGD, with any schedule.

docs/theory.md has the recursion, under "Matrix models". It is taken one update at a time, after
both spectra have been replaced by interpolation nodes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, override

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.cancellation import raise_if_cancelled
from sgdsweep.jit import kernel
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import COMMON_PARAMETERS, TrialConfig
from sgdsweep.methods.cost import NANOSECOND, Cost, Workload
from sgdsweep.methods.models import Bilinear
from sgdsweep.problem.features import Gaussian
from sgdsweep.problem.problem import Problem
from sgdsweep.simd import LANES, fma, load, pad_to_lanes, splat, store, sum_lanes
from sgdsweep.theory.exact.moments import MIN_NOISE
from sgdsweep.theory.matrix_errors import get_matrix_errors, has_centered_start
from sgdsweep.theory.predictor import EXACT, OUT_OF_SCOPE, UNSUPPORTED, CurvePredictor, RiskCurve
from sgdsweep.theory.quadrature import interpolate_masses
from sgdsweep.theory.stability.thresholds import MAX_LOSS_GROWTH

_ENTRY_UPDATES_PER_CALL, _MAX_UPDATES_PER_CALL = 2**26, 2**16
_SETUP_SECONDS, _ENTRY_SECONDS, _UPDATE_SECONDS = 2e-3, 0.5 * NANOSECOND, 60 * NANOSECOND
_TYPICAL_NODE_COUNT = 100


class BilinearPredictor(CurvePredictor):
    """Steps the mean square of each entry's error, which couples only through sums."""

    supported_parameters = COMMON_PARAMETERS - {"embedding"} | {"model"}
    needs_confirmation = False

    @override
    def get_unsupported_reason(self, config: TrialConfig, cell: Cell) -> str | None:
        if not (isinstance(config.model, Bilinear) and cell.method.is_linear):
            return OUT_OF_SCOPE
        is_gaussian = isinstance(config.features, Gaussian) and not config.has_training_set
        is_supported = cell.method.is_plain and is_gaussian and has_centered_start(config)
        return None if is_supported else UNSUPPORTED

    @override
    def get_kind(self, config: TrialConfig, cell: Cell) -> str:
        return EXACT if config.process == "sgd" else UNSUPPORTED

    @override
    def estimate_cost(self, workload: Workload) -> Cost:
        model, (d, width, _) = workload.config.model, workload.config.weight_shape
        assert isinstance(model, Bilinear)
        counts = workload.size.levels, np.unique(model.get_output_eigenvalues(width)).size
        entry_count = math.prod(min(count, _TYPICAL_NODE_COUNT) for count in counts)
        seconds = workload.update_counts * (_UPDATE_SECONDS + _ENTRY_SECONDS * entry_count)
        return Cost(_SETUP_SECONDS + 20 * NANOSECOND * d * width + seconds, 32.0 * d * width)

    @override
    def predict_curve(self, problem: Problem, config: TrialConfig, cell: Cell) -> RiskCurve | str:
        if config.process != "sgd":
            return UNSUPPORTED
        state = _make_state(*_compress_problem(problem, config, cell))
        initial_risk = float(state.squares.sum()) / 2
        updates, risks = [np.zeros(1)], [np.array([initial_risk])]
        length = min(_MAX_UPDATES_PER_CALL, 1 + _ENTRY_UPDATES_PER_CALL // state.squares.size)
        for first, last, batch in cell.get_batch_segments(config.batch):
            for start in range(first, last, length):
                raise_if_cancelled()
                k = np.arange(start, min(start + length, last), dtype=float)
                etas, new = np.full(k.size, cell.compute_step_sizes(k)), np.empty(k.size)
                _apply_updates(state, etas, float(batch), float(cell.sigma) ** 2, new)
                is_kept = _select_samples(k + 1, new, cell, config.targets)
                updates.append(k[is_kept] + 1)
                risks.append(new[is_kept])
        ceiling = MAX_LOSS_GROWTH * (initial_risk + cell.sigma**2 / 2)
        curve = RiskCurve(np.concatenate(updates), np.concatenate(risks) + 1e-300, ceiling)
        return curve._replace(variables={"expected_risk": curve.interpolate(cell.moving_steps)})


def _compress_problem(problem: Problem, config: TrialConfig, cell: Cell) -> list[Floats]:
    """Return the rows' nodes and counts, those of the columns, and the initial ρ on both."""
    rows, columns, squares, start_variance = get_matrix_errors(problem, config)
    squares, spectra = (squares + start_variance) * np.outer(rows, columns), []
    for values, other in (rows, columns), (columns, rows):
        masses = np.column_stack([np.ones(values.size), squares])[values > 0]
        eta = cell.eta * cell.schedule.peak * other[0]
        nodes, masses = interpolate_masses(values[values > 0], masses, eta, cell.horizon)
        spectra += [nodes, masses[:, 0]]
        squares = masses[:, 1:].T
    return [*spectra, squares]


def _select_samples(updates: Floats, risks: Floats, cell: Cell, targets: Sequence[float]) -> Any:
    """Return a mask of the updates that are recorded, beside a crossing, the peak, or at an end."""
    crosses = np.diff(np.searchsorted(targets, risks), prepend=-1, append=-1) != 0
    is_kept = crosses[:-1] | crosses[1:] | np.isin(updates, cell.moving_steps)
    is_kept[risks.argmax()] = True
    return is_kept


class _BilinearState(NamedTuple):
    """ρ on a grid of nodes, whose columns are padded to whole vectors."""

    row_values: Floats
    row_counts: Floats
    column_values: Floats
    column_counts: Floats
    squares: Floats  # row × column: Σρ over the entries that the two nodes stand for
    row_sums: Floats
    column_sums: Floats  # two rows: the current sums, and those that an update accumulates


def _make_state(
    rows: Floats, row_counts: Floats, columns: Floats, column_counts: Floats, squares: Floats
) -> _BilinearState:
    """Return the state for these nodes. The recursion is symmetric, so the longer axis is last."""
    if rows.size > columns.size:
        return _make_state(columns, column_counts, rows, row_counts, squares.T)
    padded = map(pad_to_lanes, (columns, column_counts, squares))
    sums = squares.sum(axis=1), pad_to_lanes(np.array([squares.sum(axis=0), 0 * columns]))
    return _BilinearState._make([np.array(rows), np.array(row_counts), *padded, *sums])


@kernel
def _apply_updates(
    state: _BilinearState, etas: Floats, batch: float, variance: float, risks: Floats
) -> None:
    """Take one update for each of `etas`, and write the mean risk after each to `risks`."""
    column_sums, new_sums = state.column_sums[0], state.column_sums[1]
    norm = 0.0
    for row_sum in state.row_sums:
        norm += row_sum
    for k, eta in enumerate(etas):
        loss, norm = norm + variance + MIN_NOISE, 0.0
        for i, squares in enumerate(state.squares):
            count, row_sum = state.row_counts[i], splat(0.0)
            shared = count * loss + 2 * state.row_sums[i]
            for j in range(0, squares.size, LANES):
                h, rho = eta * state.row_values[i] * load(state.column_values, j), load(squares, j)
                noise = fma(2 * count, load(column_sums, j), 3.0 * rho)
                noise = fma(shared, load(state.column_counts, j), noise) * (1 / batch)
                rho = fma(h, fma(h, rho + noise, -2.0 * rho), rho)
                store(squares, j, rho)
                store(new_sums, j, load(new_sums, j) + rho)
                row_sum = row_sum + rho
            state.row_sums[i] = sum_lanes(row_sum)
            norm += state.row_sums[i]
        for j in range(0, column_sums.size, LANES):
            store(column_sums, j, load(new_sums, j))
            store(new_sums, j, splat(0.0))
        risks[k] = max(norm / 2, 0.0) if abs(norm) < 1e280 else math.inf
