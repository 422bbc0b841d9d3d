"""Every exact prediction for cells of one problem. One that does not apply is NaN, or left out."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from sgdsweep.arrays import Bools, Floats
from sgdsweep.cancellation import raise_if_cancelled
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.problem.problem import Problem
from sgdsweep.spec.time import compute_probe_steps
from sgdsweep.theory.exact.cell_groups import CellGroup, iter_cell_groups
from sgdsweep.theory.exact.means import MeanCurves, compute_exact_mean, compute_volterra_curve
from sgdsweep.theory.exact.variance import predict_std
from sgdsweep.theory.stability import stationary, thresholds

# Every task of a cell's trials asks when its mean settles, so the answers are cached.
_MAX_CACHED_VALUES = 2**20  # for each problem
_settled_steps = weakref.WeakKeyDictionary[Problem, dict[object, Floats]]()


def predict_cells(problem: Problem, cells: Sequence[Cell], config: TrialConfig) -> dict[str, Any]:
    """Return the store's variables by name, with the cell as the first axis."""
    variables: dict[str, Floats] = {}
    with np.errstate(all="ignore"):  # unstable cells overflow to +inf, as they should
        for indices, group in iter_cell_groups(problem, cells):
            raise_if_cancelled()
            for name, values in _predict_group(group, config).items():
                if name not in variables:
                    variables[name] = np.full((len(cells), *values.shape[1:]), np.nan)
                variables[name][indices] = values
    for index, process in enumerate(config.processes if config.targets else ()):
        cache, keys = _get_cache(problem, cells, config, process)
        cache.update(zip(keys, variables["expected_settled_steps"][:, index], strict=True))
    return variables


def get_settled_steps(problem: Problem, cells: Sequence[Cell], config: TrialConfig) -> list[Floats]:
    """Return each cell's `expected_settled_steps`, for the single process of `config`."""
    cache, keys = _get_cache(problem, cells, config, config.process)
    if not all(key in cache for key in keys):
        with np.errstate(all="ignore"):
            for indices, group in iter_cell_groups(problem, cells):
                settled = compute_exact_mean(group, config, config.process).settled
                cache.update(zip([keys[index] for index in indices], settled, strict=True))
    return [cache[key] for key in keys]


def _get_cache(
    problem: Problem, cells: Sequence[Cell], config: TrialConfig, process: str
) -> tuple[dict[object, Floats], list[object]]:
    """Return the problem's cache of settled steps, and each cell's key in it."""
    cache = _settled_steps.setdefault(problem, {})
    if len(cache) * (len(config.targets) + 32) > _MAX_CACHED_VALUES:
        cache = _settled_steps[problem] = {}  # another thread may still read the old one
    shared = config.get_gradient_noise(process), tuple(config.targets)
    return cache, [(c.eta, c.sigma, c.method, c.schedule, c.horizon, shared) for c in cells]


def _predict_group(group: CellGroup, config: TrialConfig) -> dict[str, Floats]:
    problem, cell = group.problem, group.first_cell
    is_training_set = problem.data.is_training_set
    extra = ["homogenized"] * is_training_set + ["gd"] * bool(config.targets)
    means = {p: compute_exact_mean(group, config, p) for p in {"sgd", *config.processes, *extra}}
    sgd_risk = means["sgd"].curves[:, 0]
    rows = {p: _predict_process(group, config, p, means) for p in config.processes}
    names = rows[config.processes[0]]
    variables = {name: np.array([r[name] for r in rows.values()]).swapaxes(0, 1) for name in names}
    if is_training_set:
        variables["volterra"] = means["homogenized"].curves[:, 0]
    elif cell.method.is_plain:
        variables |= _predict_continuous_time(group, config.batch)
        variables["volterra_gap"] = _compute_max_gap(variables["volterra"], sgd_risk)
    if config.targets:
        variables["gd_steps"] = means["gd"].first
    if "expected_floor" in variables:
        sgd = rows.get("sgd")
        floors = sgd["expected_floor"] if sgd else compute_floors(group, config, "sgd")
        variables["exact_floor"] = floors
    # A training set drawn from a binned spectrum has no counterpart drawn from the true one.
    is_unknown = is_training_set and problem.population_problem.unbinned
    variables["binning_error"] = np.full(len(sgd_risk), np.nan if is_unknown else 0.0)
    if group.unbinned:
        unbinned = group._replace(quadrature=group.unbinned)
        true_risk = compute_exact_mean(unbinned, config._replace(targets=[]), "sgd").curves[:, 0]
        variables["binning_error"] = _compute_max_gap(sgd_risk, true_risk) + problem.error_bound
    return variables


def _predict_process(
    group: CellGroup, config: TrialConfig, process: str, means: dict[str, MeanCurves]
) -> dict[str, Any]:
    """Return the variables that vary by process, given each process's mean in `means`."""
    problem, cell, mean = group.problem, group.first_cell, means[process]
    is_approximated = problem.data.is_training_set and math.isnan(mean.peak)
    predicted = means["homogenized"] if is_approximated else mean
    limit = thresholds.get_gamma_max(problem, config, cell.method, process)
    is_unstable: Bools | bool
    if cell.has_limit or math.isnan(predicted.peak):
        is_unstable = group.eta[:, 0] * problem.d >= limit * stationary.STABILITY_MARGIN
    else:
        is_high = predicted.peak > thresholds.compute_risk_ceiling(problem, cell.sigma)
        is_unstable = is_high or thresholds.is_unstable_on_rows(problem, config, cell, process)
    names = (f"expected_{name}" for name in config.observables)
    variables = dict(zip(names, mean.curves.swapaxes(0, 1), strict=True)) | {
        "predicted_risk": predicted.curves[:, 0],
        "predicted_std": predict_std(group, config, process, mean.modes),
        "process_gamma_max": np.full(len(group.eta), limit),
        "expected_unstable": np.atleast_1d(is_unstable),
    }
    if config.targets:
        variables |= {"expected_steps": mean.first, "expected_settled_steps": mean.settled}
        variables["settled_spread"] = _predict_settled_spread(group, config, process, mean)
    if cell.stationary and not problem.data.is_training_set:
        variables["expected_floor"] = compute_floors(group, config, process)
    return variables


def _predict_settled_spread(
    group: CellGroup, config: TrialConfig, process: str, mean: MeanCurves
) -> Floats:
    """Return the largest relative standard deviation on the way to each target."""
    if mean.modes is None:
        return np.full(mean.settled.shape, np.nan)
    last = group.steps[:, -1:]
    probes = np.fmin(compute_probe_steps(mean.settled, last), mean.settled[..., None]).astype(int)
    steps = np.hstack([probes.reshape(len(last), -1), last])  # the largest has to come last
    std = predict_std(group._replace(steps=steps), config, process, mean.modes)
    spread = std / (mean.modes.compute_risks(steps) + group.problem.constant_risk)
    largest: Floats = np.fmax.reduce(spread[:, :-1].reshape(probes.shape), axis=-1)
    return largest


def _compute_max_gap(curves: Floats, expected: Floats) -> Floats:
    """Return the largest relative difference in each row, ignoring NaN."""
    gaps: Floats = np.fmax.reduce(np.where(curves == expected, 0.0, abs(curves / expected - 1)), 1)
    return gaps


def _predict_continuous_time(group: CellGroup, batch: int) -> dict[str, Floats]:
    """Return the variables of the Volterra equation, which describes plain SGD."""
    problem, quadrature = group.problem, group.quadrature
    variables = {"volterra": compute_volterra_curve(quadrature, group, batch)}
    if group.limit:
        variables["volterra_limit"] = compute_volterra_curve(group.limit, group, batch / problem.d)
    if group.first_cell.has_modes:
        decays = np.exp((group.eta * group.steps)[..., None] * (-2 * quadrature.values))
        initial = quadrature.values * quadrature.signal * quadrature.risk_weights
        variables["gradient_flow"] = decays @ initial
        if group.first_cell.stationary:
            weights = quadrature.values**2 * quadrature.counts * (problem.d / batch)
            variables["memory_kernel"] = group.eta**2 * (decays @ weights)
            variables |= thresholds.compute_volterra_scalars(problem, group.eta, group.sigma, batch)
    else:
        variables["gradient_flow"] = compute_volterra_curve(quadrature, group, math.inf)
    risks = variables.keys() & {"volterra", "gradient_flow", "noise_floor"}
    return variables | {name: variables[name] + problem.constant_risk for name in risks}


def compute_floors(group: CellGroup, config: TrialConfig, process: str) -> Floats:
    """Return the limit of each cell's mean risk under constant coefficients; +inf if unstable."""
    problem, method = group.problem, group.first_cell.method
    noise = config.get_gradient_noise(process)
    floors = stationary.compute_floor(problem.levels, group.eta, group.sigma, noise, method)
    if thresholds.samples_rows(problem, config, process):
        limit = thresholds.get_gamma_max(problem, config, method)
        floors[group.eta[:, 0] * problem.d >= limit] = np.inf
    return floors + problem.constant_risk
