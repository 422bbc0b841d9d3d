"""What in a valid spec is probably not what the user meant."""

from collections.abc import Iterator

import numpy as np

from sgdsweep.arrays import subsample_indices
from sgdsweep.grid.cells import Cells
from sgdsweep.problem.spectra import Atoms
from sgdsweep.runner.api import PreparedSweep
from sgdsweep.theory.exact.cell_groups import iter_cell_groups
from sgdsweep.theory.exact.equivalence import get_equivalent_problem
from sgdsweep.theory.exact.predictions import compute_floors
from sgdsweep.theory.exact.predictor import ExactMeanPredictor
from sgdsweep.theory.predictors import select_predictor


def _predict_risk_range(cells: Cells, index: int) -> tuple[float, float]:
    """Return a cell's initial risk and its noise floor; NaN where one is not known."""
    problem, (cell,) = cells.get_problem(index), cells.build_cells([index])
    config, floor = cells.get_config(index), np.nan
    if not config.loss.is_squared:
        return np.nan, np.nan
    from_zero = get_equivalent_problem(problem, config.with_risk_only())
    is_exact = isinstance(select_predictor(config, cell), ExactMeanPredictor)
    if cell.stationary and is_exact and config.model.is_vector:
        with np.errstate(all="ignore"):
            ((_, group),) = iter_cell_groups(from_zero, [cell])
            floor = compute_floors(group, config, "sgd")[0]
    return from_zero.initial_test_risk, float(floor)


def describe_inputs(job: PreparedSweep) -> Iterator[str]:
    """Yield a sentence for each input file, which says what was read from it."""
    for label, source in job.cells.problems.sources.items():
        yield f"Read {label!r}: {source.description}."


def iter_warnings(job: PreparedSweep) -> Iterator[str]:
    """Yield a sentence for each setting that is valid, but probably a mistake."""
    cells = job.approximate_cells
    if job.discards_unfinished_rerun:
        yield "The unfinished run that records more is not this spec's, so its trials are deleted."
    if idle_count := int((cells.count_updates() == 0).sum()):
        counts = f"{idle_count:,} of {cells.count:,}"
        yield f"No update is made in {counts} cells; raise time.stop or horizon."
    for spectrum in cells.sweep.axes["spectrum"]:
        sizes = cells.sweep.axes["d"] if isinstance(spectrum, Atoms) else ()
        if short := [d for d in sizes if not spectrum.get_multiplicities(d).all()]:
            yield f"At d = {short[-1]:,}, an atom of {spectrum.label!r} rounds to no eigenvalue."
    if cells.sweep.targets and not (
        job.cells.reference_is_costly or cells.problems.has_costly_problems
    ):
        yield from _iter_target_warnings(cells)


def _iter_target_warnings(cells: Cells) -> Iterator[str]:
    targets = np.array(cells.sweep.targets)
    # A sample says as much as the whole of a large grid, and does not hold up the start.
    indices = subsample_indices(cells.count, 1999)
    initial, lowest = np.array([_predict_risk_range(cells, index) for index in indices]).T
    lowest[lowest == np.inf] = np.nan  # unstable cells are reported as such
    for hits, fault, remedy in (
        (targets[:, None] >= initial, "met at the start", "lower it"),
        (targets[:, None] < lowest, "below the noise floor", "only a fluctuation reaches it there"),
    ):
        if hits.any():
            listed = ", ".join(f"{target:g}" for target in targets[hits.any(axis=1)][:4])
            count = hits.any(axis=0).sum()
            where = f"{count} of {cells.count}"
            where = where if indices.size == cells.count else f"about {count / indices.size:.0%} of"
            yield f"Target {listed} is {fault} in {where} cells; {remedy}."
