"""Stability limits, floors and rates: the numbers that describe a cell's late time."""

import math
import weakref

import numpy as np
lazy from scipy.optimize import brentq

from sgdsweep.arrays import Floats
from sgdsweep.methods.cell import Cell, Method
from sgdsweep.methods.config import COMMON_PARAMETERS, TrialConfig
from sgdsweep.problem.features import Resample
from sgdsweep.problem.levels import Levels
from sgdsweep.problem.problem import Problem
from sgdsweep.spec.processes import PROCESSES
from sgdsweep.theory.quadrature import get_general_quadrature
from sgdsweep.theory.secular import find_lowest_root
from sgdsweep.theory.stability import stationary
from sgdsweep.theory.stability.row_limit import compute_row_limit

# A mean with varying coefficients counts as unstable above this multiple of the initial loss.
MAX_LOSS_GROWTH = 100.0
# The parameters that the limits take into account. Only the squared loss has limits.
LIMIT_PARAMETERS = COMMON_PARAMETERS - {"loss"} | {"preconditioner"}
_MAX_CACHED_LIMITS = 10_000  # for each covariance
_limits = weakref.WeakKeyDictionary[object, dict[object, float]]()


def compute_gamma_critical(problem: Problem, batch: int) -> float:
    """Return 2B/λ̄, the γ at which the Volterra equation's kernel has mass 1."""
    return 2 * batch * problem.d / get_general_quadrature(problem.levels).trace


def compute_gamma_rule(problem: Problem, batch: int) -> float:
    """Return min(2B/λ̄, 2d/λ_max), the two asymptotes of `gamma_max`."""
    noiseless_limit = 2 * problem.d / float(problem.levels.values[0])
    return min(compute_gamma_critical(problem, batch), noiseless_limit)


def samples_rows(problem: Problem, config: TrialConfig, process: str) -> bool:
    """Return whether `process` draws its samples from the rows of a table or a training set."""
    has_rows = isinstance(config.features, Resample) or problem.data.is_training_set
    return PROCESSES[process].draws_samples and has_rows


def get_gamma_max(
    problem: Problem, config: TrialConfig, method: Method, process: str = "sgd"
) -> float:
    """Return the largest constant γ at which `process` is stable in mean square; NaN if unknown."""
    if not method.optimizer.is_constant:
        return math.nan
    cache = _limits.setdefault(problem.covariance_owner, {})
    noise, on_rows = config.get_gradient_noise(process), samples_rows(problem, config, process)
    key = noise, on_rows, method.compute_coefficients(), method.weight_decay
    if (limit := cache.get(key)) is None:
        if len(cache) > _MAX_CACHED_LIMITS:
            cache.clear()
        rows = problem.data.rows if on_rows else None
        limit = cache[key] = problem.d * _compute_max_eta(problem.levels, rows, noise, method)
    return limit


def _compute_max_eta(
    levels: Levels, rows: Floats | None, noise: tuple[float, float], method: Method
) -> float:
    batch, kappa = noise
    if rows is not None:
        values = np.repeat(levels.values, levels.counts.astype(np.int64))
        return compute_row_limit(rows, values, int(batch), method)
    if math.isnan(kappa):
        return math.nan
    upper = stationary.compute_noiseless_limit(float(levels.values[0]), method)
    if batch == math.inf:
        return upper
    if method.is_heavy_ball:  # m = Σ (ηλ/B′)/(2 − cηλ) = 1 is a secular equation in −2/η
        beta, quadrature = method.compute_coefficients().beta, get_general_quadrature(levels)
        effective_batch, values = batch * (1 - beta), quadrature.values[None]
        rates = -(1 / (1 + beta) + kappa / effective_batch) * values
        return -2 / find_lowest_root(rates, quadrature.counts * values / effective_batch).item()

    @np.errstate(all="ignore")
    def compute_excess(log_eta: float) -> float:
        share = stationary.compute_feedback(levels, np.exp([[log_eta]]), noise, method)
        return min(share.item(), 2.0) - 1

    return math.exp(brentq(compute_excess, math.log(upper) - 80, math.log(upper), xtol=1e-14))


def compute_risk_ceiling(problem: Problem, sigma: float) -> float:
    """Return the mean risk above which a cell with varying coefficients counts as unstable."""
    return MAX_LOSS_GROWTH * (problem.initial_risk + sigma**2 / 2)


def is_unstable_on_rows(problem: Problem, config: TrialConfig, cell: Cell, process: str) -> bool:
    """Return whether `process` samples rows on which it may diverge, which its mean does not show.

    An update at s times their limit multiplies the second moments by at most 1 + 2ηλ₁(s − 1).
    """
    if not samples_rows(problem, config, process):
        return False
    method, horizon = cell.method.to_limit_method(), cell.horizon
    limit = get_gamma_max(problem, config, method) / problem.d
    if cell.has_limit:
        return cell.eta >= limit * stationary.STABILITY_MARGIN
    grid = np.append(np.geomspace(1, horizon + 1, 500), np.linspace(0, horizon, 500))
    edges = np.unique(np.append(grid, cell.schedule.get_kinks(horizon)).clip(0, horizon) // 1)
    eta = cell.compute_step_sizes((edges[:-1] + edges[1:] - 1) / 2)
    # The batch size may also fall.
    limits = limit * np.minimum(1.0, cell.schedule.compute_batch_factors(edges[:-1]))
    top = (problem.levels.values[0] + method.weight_decay) / method.compute_coefficients().gap
    growth = np.log1p(2 * eta * top * np.maximum(eta / limits - 1, 0.0)) @ np.diff(edges)
    return bool(growth > math.log(MAX_LOSS_GROWTH))


def compute_thresholds(problem: Problem, config: TrialConfig, method: Method) -> dict[str, float]:
    """Return the store's thresholds that do not depend on the step size, by name."""
    batch, levels = config.batch, problem.levels
    plain = {
        "gamma_critical": compute_gamma_critical(problem, batch),
        "gamma_rule": compute_gamma_rule(problem, batch),
        "gamma_transition": 2 * batch / problem.limit[0].edge_integral if problem.limit else np.nan,
    }
    is_plain = method.is_heavy_ball and not method.vectors.velocity
    return (plain if is_plain else dict.fromkeys(plain, math.nan)) | {
        "gamma_max": get_gamma_max(problem, config, method),
        "batch_critical": get_general_quadrature(levels).trace / float(levels.values[0]),
    }


def compute_volterra_scalars(
    problem: Problem, eta: Floats, sigma: Floats, batch: int
) -> dict[str, Floats]:
    """Return the Volterra equation's kernel mass, floor and decay rates (per epoch), by name."""

    def find_rates(values: Floats, shares: Floats) -> Floats:
        return find_lowest_root(2 * values, values**2 * shares / batch)

    gamma, quadrature = eta * problem.d, get_general_quadrature(problem.levels)
    mass = gamma[:, 0] / compute_gamma_critical(problem, batch)
    masses = quadrature.values * quadrature.counts
    weight = (quadrature.risk_weights * masses).sum() / quadrature.trace
    floor = sigma[:, 0] ** 2 * weight * mass / (1 - mass)
    scalars = {
        "kernel_mass": mass,
        "noise_floor": np.where(mass < stationary.STABILITY_MARGIN, floor, np.inf),
        "decay_rate": find_rates(gamma * quadrature.values, quadrature.counts / problem.d),
    }
    if problem.limit:
        law, quadrature = problem.limit[0], get_general_quadrature(problem.limit[1])
        rates = scalars["decay_rate_limit"] = 2 * gamma[:, 0] * law.edge
        if (has_root := gamma[:, 0] > 2 * batch / law.edge_integral).any():
            in_bulk = quadrature.values >= law.edge
            values = gamma[has_root] * quadrature.values[in_bulk]
            rates[has_root] = find_rates(values, quadrature.counts[in_bulk])
    return scalars
