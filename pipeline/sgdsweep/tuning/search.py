"""Find the least of a function of the step size, which may have many minima.

The function is a logarithm, and +inf where a step size is not allowed. After a scan, the interval
that could hide the lowest value is halved, until none could hide a better one. What an interval
could hide is judged from the curvature of the points around it.
"""

import math
from collections.abc import Callable

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.tuning.goals import MIN_SCORE

TOLERANCE = 2e-4  # of the logarithm; the result has to be within 1e-3 of the best
_DIGITS = range(4, 9)  # the fewest that serve, so that trials do not depend on the last bits
_CURVATURE_FACTOR = 2.0  # times the dip that the curvature shows
_ROUGH_CURVATURE_FACTOR = 8.0
_MAX_POINTS = 3000
_MAX_LOGIT = 8.5  # to a limit: the logit of 0.9998, which four digits still tell from 1
_MAX_LOG_DISTANCE = 60.0  # from the start, in log γ
_STEP, _STEP_GROWTH, _MAX_STEP = 0.8, 1.25, 1.5  # of the scan, in x
_FINE_STEPS, _FINE_FROM = (0.01, 0.2), 6.0
_WORSE_MARGIN = 0.7  # worse than the best, by a factor of 2


class StepSizeSearch:
    """Minimises `loss(γ)`: call a scan, then `refine_minimum`, then `get_best_gamma`.

    It works on the position x of γ = scale·eˣ or, if `is_bounded` by `scale`, on the logit x of
    γ/scale, since the best γ may then be very near the bound.
    """

    def __init__(
        self,
        loss: Callable[[float], float],
        scale: float,
        *,
        is_bounded: bool = False,
        tolerance: float = TOLERANCE,
        max_points: int = _MAX_POINTS,
    ) -> None:
        self._loss, self._scale, self._bounded = loss, scale, is_bounded
        self._tolerance, self._max_points = tolerance, max_points
        self._losses: dict[float, float] = {}
        self._oscillates = False

    def _to_gamma(self, x: float) -> float:
        return self._scale / (1 + math.exp(-x)) if self._bounded else self._scale * math.exp(x)

    def _to_position(self, gamma: Floats) -> Floats:
        return np.log(gamma / (self._scale - gamma) if self._bounded else gamma / self._scale)

    def _choose_round_gamma(self, low: float, high: float) -> float | None:
        """Return a γ of few digits near the middle of two positions, or None if there is none."""
        middle, reach = (low + high) / 2, (high - low) / 4
        for digits in _DIGITS:
            gamma = float(f"{self._to_gamma(middle):.{digits}g}")
            if self._to_gamma(middle - reach) < gamma < self._to_gamma(middle + reach):
                return gamma
        return None

    def _evaluate_near(self, x: float, radius: float) -> float:
        gamma = self._choose_round_gamma(x - radius, x + radius) or self._to_gamma(x)
        if gamma not in self._losses:
            self._losses[gamma] = self._loss(gamma)
        return self._losses[gamma]

    @property
    def min_score(self) -> float:
        """The least loss found so far."""
        return min(self._losses.values(), default=math.inf)

    def scan_range(self, min_gamma: float) -> None:
        """Scan both ways until the loss is clearly worse. Below `min_gamma` nothing moves."""
        if self._bounded:
            for x in _MAX_LOGIT, 5.0, 2.5:
                self._evaluate_near(x, 1.0)
        else:
            self._scan_direction(_STEP / 2, _STEP / 2, min_gamma)
        self._scan_direction(1.0 if self._bounded else 0.0, -_STEP, min_gamma)

    def _scan_direction(self, x: float, step: float, min_gamma: float) -> None:
        """Evaluate and record the loss from position `x` in growing steps, until it has risen."""
        worse_count, min_loss = 0, math.inf
        while abs(x) < _MAX_LOG_DISTANCE:
            loss = self._evaluate_near(x, abs(step) / 4)
            is_still_unstable = step < 0 and loss == min_loss == math.inf
            worse_count = 0 if loss < min_loss or is_still_unstable else worse_count + 1
            min_loss = min(min_loss, loss)
            # Beyond a plateau there may be another minimum.
            is_beyond = loss >= min_loss + _WORSE_MARGIN or self._to_gamma(x) < min_gamma
            if worse_count >= 2 and is_beyond:
                return
            x, step = x + step, math.copysign(min(abs(step) * _STEP_GROWTH, _MAX_STEP), step)

    def scan_oscillation(self, min_gamma: float, phase: float) -> None:
        """Scan finely enough for a loss that oscillates with `phase`·√γ radians."""
        self._oscillates = True
        allowed = [gamma for gamma, loss in self._losses.items() if loss < math.inf]
        x = float(self._to_position(np.array(allowed)).max(initial=-_MAX_LOG_DISTANCE))
        x = min(x + _STEP, _FINE_FROM)
        while self._to_gamma(x) > min_gamma:
            step = float(np.clip(1 / (phase * math.sqrt(self._to_gamma(x))), *_FINE_STEPS))
            self._evaluate_near(x, step / 4)
            x -= step

    def refine_minimum(self, rival: float = math.inf) -> None:
        """Halve each interval that could hide a loss below both `min_score` and `rival`."""
        settled: set[tuple[float, float]] = set()  # intervals too narrow to halve
        while len(self._losses) < self._max_points:
            gammas, losses = np.array(sorted(self._losses.items())).T
            xs = self._to_position(gammas)
            with np.errstate(all="ignore"):
                lower_bounds = _bound_intervals(xs, losses, oscillates=self._oscillates)
            threshold = min(losses.min(), rival) - self._tolerance
            promising = np.flatnonzero(lower_bounds.clip(MIN_SCORE) < threshold)
            order = promising[np.argsort(np.fmin(losses[:-1], losses[1:])[promising])]
            intervals = [each for i in order if (each := (xs[i], xs[i + 1])) not in settled]
            if not intervals:
                return
            for interval in intervals[: 1 + len(intervals) // 8]:
                if gamma := self._choose_round_gamma(*interval):
                    self._losses[gamma] = self._loss(gamma)
                else:
                    settled.add(interval)

    def get_best_gamma(self) -> float:
        """Return the γ with the fewest digits among those within the tolerance of the best."""
        threshold = self.min_score + self._tolerance
        good = sorted(gamma for gamma, loss in self._losses.items() if loss <= threshold)
        for digits in _DIGITS:
            if short := [gamma for gamma in good if float(f"{gamma:.{digits}g}") == gamma]:
                good = short
                break
        min_loss = min(self._losses[gamma] for gamma in good)
        tied = [gamma for gamma in good if self._losses[gamma] == min_loss]
        return tied[len(tied) // 2]


def _bound_intervals(xs: Floats, losses: Floats, *, oscillates: bool) -> Floats:
    """Return a lower bound on the loss in each interval between neighbouring positions."""
    widths, lower = np.diff(xs), np.fmin(losses[:-1], losses[1:])
    slopes = np.diff(losses) / widths
    slopes[~np.isfinite(slopes)] = np.nan
    before, after = np.append(np.nan, slopes[:-1]), np.append(slopes[1:], np.nan)
    # Beside a step size that is not allowed, the loss may go on falling up to it.
    fall = np.where(losses[1:] == np.inf, -before, after)
    at_wall = lower - _CURVATURE_FACTOR * widths * np.nan_to_num(fall, nan=1.0).clip(0, None)
    bounds = _bound_by_parabola(xs, losses, _CURVATURE_FACTOR)
    # Between oscillations a risk may all but vanish, which its logarithm gives no warning of.
    turns = np.append(False, np.append(slopes[:-1] * slopes[1:] < 0, False))
    if (is_rough := np.convolve(turns, np.ones(8))[4:-4] > (0 if oscillates else 1)).any():
        ratios = np.where(losses < np.inf, np.exp(np.minimum(losses - losses.min(), 500.0)), np.inf)
        dips = np.log(_bound_by_parabola(xs, ratios, _ROUGH_CURVATURE_FACTOR).clip(1e-300, None))
        bounds = np.where(is_rough, np.fmin(losses.min() + dips, bounds), bounds)
    return np.where(lower == np.inf, np.inf, np.where(np.isnan(slopes), at_wall, bounds))


def _bound_by_parabola(xs: Floats, values: Floats, curvature_factor: float) -> Floats:
    """Return the minimum of a parabola over each interval, with the nearby curvature scaled up."""
    widths, rises = np.diff(xs), np.diff(values)
    curvatures = np.abs(np.diff(rises / widths) / (widths[:-1] + widths[1:]))
    curvatures = np.concatenate([[0.0], np.where(np.isfinite(curvatures), curvatures, 0.0), [0.0]])
    bulge = curvature_factor * np.maximum(curvatures[:-1], curvatures[1:]) * widths**2
    share = np.nan_to_num((1 - rises / bulge) / 2).clip(0, 1)
    bounds: Floats = values[:-1] + share * (rises - bulge * (1 - share))
    return bounds
