"""Pilot trials, which stand in for a prediction. They have draws of their own, so that a step size
is not chosen for the noise in the stored trials."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from sgdsweep.arrays import Bools, Floats, Ints
from sgdsweep.crossings import find_crossing_indices
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.cost import Workload
from sgdsweep.problem.problem import Problem
from sgdsweep.simulate.engines import select_engine
from sgdsweep.tuning.goals import get_goal_targets, is_goal_a_mean, score_final_state

# Far above any stored trial's index, so that pilots have their own samples, starts and signals.
_FIRST_PILOT_INDEX = 2**30
_GROUP_SIZE, _MAX_TRIALS = 4, 256  # trials come in groups, and a scan takes one
_STEEP_FACTOR, _MAX_STEEP_TRIALS = 1.5, 48
_MEDIAN_ERROR_FACTOR = 3.0  # shared draws cancel less in a difference of medians than of means
_SETTLING_UPDATES = 2e7  # of all the trials that locate a target, unless that leaves only one
_SIGMAS = 3.0  # standard errors, for a significant difference
_SCAN_EXTENSION, _SCAN_LOG_STEP, _MAX_SCANS = 4, math.log(3), 8
_ZOOM_OFFSETS, _MAX_ZOOMS = np.linspace(-1, 1, 7), 6
# A mean field errs mostly by overrating the damage of a large step, so most points lie above.
_CHECK_FACTORS = 1 / 4, 1 / 2, 1, 2, 4, 16, 128
_MAX_NOISE = 0.06
# Noise or an asymmetric minimum can fail a good η, so a second check has more trials, nearer to it.
# The last entry limits the part of a gain that a check may attribute to noise.
_CHECKS = (
    (_CHECK_FACTORS, range(_GROUP_SIZE), 0.0),
    ((1 / 3, 3 / 4, 1, 4 / 3, 3, 16, 128), range(_GROUP_SIZE, 4 * _GROUP_SIZE), _MAX_NOISE),
)
_PRECISION = 0.03  # of the logarithm of each mean score; a smaller gain is not pursued
_FINAL_SHARE, _FINAL_TIME_COUNT = 0.01, 8  # of the run, over which the final risk is averaged
_WATCHED_TIME_COUNT = 200  # at which a mean is compared with a target, on each of two scales


def estimate_confirmation_seconds(workload: Workload) -> Any:
    """Return each cell's time in `confirm_step_sizes`, where the longest run makes all draws."""
    counts, point_count = np.unique(workload.update_counts) + 1, len(_CHECK_FACTORS)
    shared_count = point_count * counts.sum() / counts[-1]
    return point_count * estimate_pilot_seconds(workload, _GROUP_SIZE, shared_count)


def estimate_search_seconds(workload: Workload) -> Any:
    """Return each cell's typical time in `find_best_eta`.

    Label noise gives a wide minimum, which two zooms with a few groups of trials find. Without it
    the risk falls exponentially, so that the minimum is steep and the scores vary widely.
    """
    config, point_count = workload.config, _ZOOM_OFFSETS.size
    # The part of the target that an embedding misses acts as label noise.
    has_noise = workload.cell.sigma or config.has_class_labels or config.embedding.kind != "none"
    trial_count, zoom_count = (4 * _GROUP_SIZE, 2) if has_noise else (2 * _MAX_STEEP_TRIALS, 3)
    if not is_goal_a_mean(config):
        trial_count = min(trial_count * int(_MEDIAN_ERROR_FACTOR**2), _MAX_TRIALS)
    # Each zoom after the first has three of its points from the one before.
    calls = [(2 * _SCAN_EXTENSION, _GROUP_SIZE), (point_count, trial_count)]
    calls += [(point_count - 3, trial_count)] * (zoom_count - 1)
    return sum(size * estimate_pilot_seconds(workload, trials, size) for size, trials in calls)


def estimate_pilot_seconds(workload: Workload, trial_count: int, shared_count: float = 1) -> Any:
    """Return the time of that many pilot trials at one of `shared_count` step sizes."""
    config, cell = workload.config, workload.cell
    time_count = 2 * _WATCHED_TIME_COUNT if get_goal_targets(config) else _FINAL_TIME_COUNT
    cell = cell._replace(steps=np.full(time_count, cell.horizon))
    config = config.with_risk_only()._replace(targets=())
    workload = workload._replace(config=config, cell=cell, shared_cell_count=shared_count)
    seconds, _, group_size, *_ = select_engine(config, cell).estimate_cost(workload)
    return seconds * group_size * math.ceil(trial_count / group_size)


def count_settling_trials(update_counts: Any) -> Any:
    """Return the number of pilot trials that locate the targets in runs of so many updates."""
    return np.clip(_SETTLING_UPDATES // np.maximum(update_counts, 1), 1, 2 * _GROUP_SIZE)


class PilotTrials:
    """Trials of one process at any step size and horizon, all of which get the same draws."""

    def __init__(self, problem: Problem, config: TrialConfig, cell: Cell) -> None:
        self._problem, self._cell, self._targets = problem, cell, get_goal_targets(config)
        self._uses_mean = is_goal_a_mean(config)
        self._config = config.with_risk_only()._replace(targets=(), is_pilot=True)
        self._scores = defaultdict[float, list[Floats]](list)  # by log η, for each group of trials

    def estimate_settled_steps(self, targets: Sequence[float]) -> Floats:
        """Return about when the mean risk stays at or below each target; +inf if it does not."""
        steps = np.unique(_choose_watched_steps(self._cell.horizon))
        trials = range(int(count_settling_trials(self._cell.horizon)))
        mean = self._simulate_risks([self._cell._replace(steps=steps)], trials)[0].mean(axis=0)
        return _find_settled_steps(mean, steps, targets)

    @np.errstate(all="ignore")
    def confirm_step_sizes(self, cells: Sequence[Cell]) -> Bools:
        """Return for each cell whether no learning rate from η/4 to 128·η scores clearly better.

        `cells` differ only in η and the horizon. They run together, and so draw their samples once.
        """
        is_confirmed = np.zeros(len(cells), bool)
        for check in _CHECKS:
            if unconfirmed := list(itertools.compress(cells, ~is_confirmed)):
                is_confirmed[~is_confirmed] = self._check_step_sizes(unconfirmed, *check)
        return is_confirmed

    def _check_step_sizes(
        self, cells: Sequence[Cell], factors: Sequence[float], trials: range, max_noise: float
    ) -> Bools:
        varied = [cell._replace(eta=cell.eta * x) for cell in cells for x in factors]
        scores = self._score_cells(varied, trials).reshape(len(cells), len(factors), -1)
        losses = np.array([self._aggregate_scores(each) for each in scores]).T
        errors = np.nan_to_num([self._compare_neighbors(each)[1].max() for each in scores])
        below, center, above = losses[factors.index(1) - 1 :][:3]
        # What the vertex of a parabola through these three gains, if it lies between them.
        gain = (above - below) ** 2 / (8 * (above + below - 2 * center))
        gain = np.where(center <= np.minimum(below, above), gain, 0.0)
        max_gain = _compute_max_gain(errors, max_noise)
        is_confirmed: Bools = np.maximum(center - losses.min(axis=0), gain) <= max_gain
        return is_confirmed

    @np.errstate(all="ignore")
    def find_best_eta(self, guess: float) -> float:
        """Return the learning rate with the best score, searching from `guess`."""
        center, radius = self._scan_coarsely(math.log(guess)), _SCAN_LOG_STEP
        trial_count = 2 * _GROUP_SIZE
        for _ in range(_MAX_ZOOMS):
            log_etas = center + radius * _ZOOM_OFFSETS
            scores = self._score_step_sizes(log_etas, trial_count)
            trial_count = max(trial_count, self._count_needed_trials(scores, trial_count))
            scores = self._score_step_sizes(log_etas, trial_count)
            losses = self._aggregate_scores(scores)
            rises, errors = self._compare_neighbors(scores)
            center = log_etas[losses.argmin()]
            if rises.size < 3:  # the best is at an end, so the grid moves on
                continue
            if rises.max() < 3 * _PRECISION:
                return math.exp(_fit_vertex(log_etas, losses))
            if trial_count > _MAX_STEEP_TRIALS and np.all(rises <= _SIGMAS * errors):
                break  # a finer grid would only choose among noise
            radius /= 3
        return math.exp(center)

    @np.errstate(all="ignore")
    def is_clearly_better(self, eta: float, rival_eta: float) -> bool:
        """Return whether `eta` gains more than a check allows, in as many trials as any η had."""
        trial_count = _GROUP_SIZE * max(map(len, self._scores.values()))
        scores = self._score_step_sizes(np.log([eta, rival_eta]), trial_count)
        (_, gain), errors = self._compare_neighbors(scores)
        return bool(gain > _compute_max_gain(errors.max(), _MAX_NOISE))

    def _scan_coarsely(self, center: float) -> float:
        """Return the best log η of a coarse grid, which grows until that is not at an end."""
        low, high = -_SCAN_EXTENSION, _SCAN_EXTENSION
        for _ in range(_MAX_SCANS):
            log_etas = center + _SCAN_LOG_STEP * np.arange(low, high)
            best = self._aggregate_scores(self._score_step_sizes(log_etas, _GROUP_SIZE)).argmin()
            low -= _SCAN_EXTENSION * (best == 0)
            high += _SCAN_EXTENSION * (best == log_etas.size - 1)
        return float(log_etas[best])

    def _aggregate_scores(self, scores: Floats) -> Floats:
        """Return the logarithm of each step size's mean score, or of its median."""
        losses: Floats = np.log((np.mean if self._uses_mean else np.median)(scores, axis=1))
        return losses

    def _compare_neighbors(self, scores: Floats) -> tuple[Floats, Floats]:
        """Return the loss above the best, and its standard error, at the best and its neighbours.

        Their shared draws cancel in the differences.
        """
        losses = self._aggregate_scores(scores)
        best, relative = int(losses.argmin()), scores / np.exp(losses)[:, None]
        relative = relative if self._uses_mean else _MEDIAN_ERROR_FACTOR * np.log(relative)
        neighbors = slice(max(best - 1, 0), best + 2)
        deviations = np.nan_to_num((relative[neighbors] - relative[best]).std(axis=1))
        return losses[neighbors] - losses[best], deviations / math.sqrt(scores.shape[1] - 1)

    def _count_needed_trials(self, scores: Floats, trial_count: int) -> int:
        """Return the number of trials that distinguishes the best step size from its neighbours.

        While a neighbour is far worse, a finer grid gains more than further trials do.
        """
        rises, errors = self._compare_neighbors(scores)
        needed = trial_count * (errors.max() / _PRECISION) ** 2 / 2
        max_trials = _MAX_STEEP_TRIALS if rises.max() > math.log(_STEEP_FACTOR) else _MAX_TRIALS
        return min(_GROUP_SIZE * math.ceil(needed / _GROUP_SIZE), max_trials)

    def _score_step_sizes(self, log_etas: Floats, trial_count: int) -> Floats:
        """Return `_score_cells` of the first trials. Only those not yet simulated are run."""
        keys, group_count = log_etas.round(9).tolist(), trial_count // _GROUP_SIZE
        known_counts = [len(self._scores[key]) for key in keys]
        for known in set(known_counts) & set(range(group_count)):
            missing = [key for key, count in zip(keys, known_counts, strict=True) if count == known]
            cells = [self._cell._replace(eta=math.exp(key)) for key in missing]
            scores = self._score_cells(cells, range(known * _GROUP_SIZE, trial_count))
            for key, row in zip(missing, scores, strict=True):
                self._scores[key] += np.split(row, group_count - known)
        return np.array([np.concatenate(self._scores[key][:group_count]) for key in keys])

    def _score_cells(self, cells: Sequence[Cell], trials: range) -> Floats:
        """Return positive scores with shape `(cell, trial or group of trials)`."""
        horizons, settled_steps = np.array([[cell.horizon] for cell in cells]), None
        # Averaging over time would move a median.
        shares = np.linspace(1 - _FINAL_SHARE, 1, _FINAL_TIME_COUNT) if self._uses_mean else [1.0]
        steps = np.round(horizons * shares).astype(np.int64)
        if self._targets:
            steps = np.array([_choose_watched_steps(cell.horizon) for cell in cells])
        cells = [cell._replace(steps=row) for cell, row in zip(cells, steps, strict=True)]
        risks = self._simulate_risks(cells, trials)
        final_risks = risks.mean(axis=-1)
        if self._targets:
            # The goal is that the mean settles, so groups of trials replace single ones.
            means = risks.reshape(len(cells), -1, _GROUP_SIZE, steps.shape[1]).mean(axis=2)
            final_risks = means[..., -1]
            settled_steps = np.array(
                [_find_settled_steps(*row, self._targets) for row in zip(means, steps, strict=True)]
            )
        scores: Floats = np.exp(
            score_final_state(final_risks, settled_steps, self._targets, horizons)
        )
        return scores

    def _simulate_risks(self, cells: Sequence[Cell], trials: range) -> Floats:
        """Return the risks with shape `(cell, trial, time)`."""
        trials = range(_FIRST_PILOT_INDEX + trials.start, _FIRST_PILOT_INDEX + trials.stop)
        engine = select_engine(self._config, self._cell)
        return engine.compute_trials(self._problem, self._config, cells, trials)["risk"]


def _compute_max_gain(errors: Any, max_noise: float) -> Any:
    """Return the largest gain that is not pursued, given its standard error."""
    return _PRECISION + np.minimum(2 * errors, max_noise)


def _choose_watched_steps(horizon: int) -> Ints:
    """Return ascending updates on a logarithmic and a linear scale, with repeats."""
    count = _WATCHED_TIME_COUNT
    steps = np.append(np.geomspace(1, horizon + 1, count) - 1, np.linspace(0, horizon, count))
    return np.sort(steps.round().astype(np.int64))


def _find_settled_steps(curves: Floats, steps: Any, targets: Sequence[float]) -> Floats:
    """Return the first of `steps` from which each curve stays at each target, on the last axis."""
    _, indices = find_crossing_indices(curves[..., None, :], np.array(targets))
    return np.append(steps, np.inf)[indices]


def _fit_vertex(log_etas: Floats, losses: Floats) -> float:
    """Return the vertex of a parabola through the points near the minimum, to average noise out."""
    is_near = losses < losses.min() + 10 * _PRECISION
    near, center = log_etas[is_near], log_etas.mean()
    curvature, slope, _ = np.polyfit(near - center, losses[is_near], 2)
    if not curvature > 0:
        return float(log_etas[losses.argmin()])
    return float(np.clip(center - slope / (2 * curvature), near.min(), near.max()))
