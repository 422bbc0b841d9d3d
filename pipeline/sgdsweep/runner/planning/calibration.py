"""Scale the cost estimates to this machine, by timing short parts of the sweep's own work."""

import math
import time
from collections.abc import Callable

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.grid.cells import Cells
from sgdsweep.methods.cost import NANOSECOND, Cost, Workload
from sgdsweep.problem.problems import ProblemKey
from sgdsweep.runner.planning.cost import CALL_SECONDS
from sgdsweep.runner.tasks import compute
from sgdsweep.simulate.engines import select_engine

_PROBE_COUNT, _PROBE_SECONDS = 6, 0.03
_MIN_TRIALS = 8  # that a kernel needs to reach its speed, where the sweep has as many
_SAFE_STEP_FACTOR = 1e-3
_MAX_PROBE_SECONDS = 1.0  # a part that cannot be made shorter than this is not timed


def measure_trial_factor(cells: Cells, seconds: Floats, run_shares: Floats) -> float:
    """Return the measured over the estimated time of trials.

    Args:
        cells: The grid, with problems that are cheap to build.
        seconds: The estimated work, with shape `(cell, process)`.
        run_shares: The share of its updates that a trial makes, with the same shape.
    """
    sweep, sets = cells.sweep, cells.group_by_draws({})
    update_counts = cells.count_updates()[:, None] * run_shares

    def measure_ratio(flat_index: int) -> float:
        index, column = divmod(flat_index, seconds.shape[1])
        indices, process = sets[index // sets.shape[1]], sweep.processes[column]
        config, group = cells.get_config(index).with_process(process), cells.build_cells(indices)
        key = ProblemKey.from_parameters(cells.get_parameters(index))
        size = cells.problems.estimate_size(key, config.test_spectrum)
        engine = select_engine(config, group[index % len(group)])
        members = [i for i, cell in enumerate(group) if select_engine(config, cell) is engine]
        group, counts = [group[i] for i in members], update_counts[indices[members], column]

        def estimate_costs(counts: Floats) -> list[Cost]:
            pairs = zip(group, counts, strict=True)
            return [
                engine.estimate_cost(Workload(config, c, size, k, len(group))) for c, k in pairs
            ]

        costs = estimate_costs(counts)
        group_size = costs[0].trial_group_size
        trial_seconds = max(sum(x.seconds for x in costs), NANOSECOND)
        max_trials = 1 if config.has_equal_trials else sweep.trials or _MIN_TRIALS
        trial_count = min(max(_MIN_TRIALS, _PROBE_SECONDS / trial_seconds), max_trials)
        trials = range(group_size * math.ceil(trial_count / group_size))
        share = _PROBE_SECONDS / (trial_seconds * len(trials))
        counts = np.minimum(counts, np.ceil(counts * share) + 8)
        estimate = float(
            sum(x.seconds for x in estimate_costs(counts)) * len(trials) + CALL_SECONDS
        )
        if estimate > _MAX_PROBE_SECONDS:
            return 1.0
        # Tuned step sizes are only guessed here, and a run that diverges would end early.
        factor = _SAFE_STEP_FACTOR if cells.reference_name == "gamma_best" else 1.0
        pairs = zip(group, counts, strict=True)
        short = [cell._replace(horizon=int(k), eta=factor * cell.eta) for cell, k in pairs]
        problem = cells.get_problem(index)
        return _time_call(lambda: engine.run_trials(problem, config, short, trials)) / estimate

    return _average_ratio(seconds.ravel(), measure_ratio)


def measure_prediction_factor(cells: Cells, seconds: Floats) -> float:
    """Return the measured over the estimated time of predictions, given each cell's `seconds`."""
    sets = cells.group_by_draws({})

    def measure_ratio(index: int) -> float:
        indices = sets[index // sets.shape[1]]
        if seconds[indices].sum() > _PROBE_SECONDS:
            indices = np.arange(index, indices[-1] + 1)[: 1 + int(_PROBE_SECONDS / seconds[index])]
        estimate = float(seconds[index] * len(indices))
        return _time_call(lambda: compute.compute_predictions(cells, indices)) / estimate

    return _average_ratio(seconds * (seconds < 10 * _PROBE_SECONDS), measure_ratio)


def _average_ratio(seconds: Floats, measure_ratio: Callable[[int], float]) -> float:
    """Return the mean of `measure_ratio` at indices that stand for equal shares of `seconds`."""
    if not seconds.any():
        return 1.0
    marks = (np.arange(_PROBE_COUNT) + 0.5) / _PROBE_COUNT * seconds.sum()
    indices, counts = np.unique(np.searchsorted(np.cumsum(seconds), marks), return_counts=True)
    return float(np.average(list(map(measure_ratio, indices.tolist())), weights=counts))


def _time_call(function: Callable[[], object]) -> float:
    """Return the CPU seconds of a second call of `function`, since the first may compile."""
    function()
    start = time.process_time()
    function()
    return time.process_time() - start
