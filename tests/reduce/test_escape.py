"""The escape from a plateau, on curves whose answer is known."""

import numpy as np
import pytest
import xarray as xr

from sgdsweep import reduce
from sgdsweep.store.schema import REASONS

TIMES = np.arange(301.0)


def compute_escape(risks):
    """`risks` has the shape `(..., trial, time)`, and its first trial is also the prediction."""
    risk = xr.DataArray(risks, {"t": TIMES}, ("d", "trial", "t")[-risks.ndim :])
    return reduce.escape(xr.Dataset({"risk": risk, "predicted_risk": risk.isel(trial=0)}))


def draw_plateaus(escape_times):
    """Return risks that fall to 0.02, and then pass 0.01 at `escape_times`."""
    return np.exp(-TIMES / 2) + 0.02 / (1 + np.exp((TIMES - escape_times[..., None]) / 5))


def test_escape_time_and_its_spread_match_the_curves():
    result = compute_escape(draw_plateaus(np.roll(np.linspace(100, 200, 41), -20)))
    assert result.plateau_risk == pytest.approx(0.02, rel=0.01)
    expected = {"escape_t": 150, "early_escape_t": 110, "late_escape_t": 190}
    assert {name: result[name].item() for name in expected} == pytest.approx(expected, rel=0.01)
    assert result.predicted_escape_t == pytest.approx(150, rel=0.01)


def test_interval_covers_the_escape_time():
    result = compute_escape(draw_plateaus(np.random.default_rng(0).normal(150, 10, (200, 16))))
    assert 0.9 <= ((result.escape_t_low < 150) & (result.escape_t_high > 150)).mean() <= 0.99


def test_trials_that_stay_on_the_plateau_have_no_finite_time():
    result = compute_escape(draw_plateaus(np.array([100.0] * 6 + [1000.0] * 2)))
    assert np.isfinite(result.escape_t)
    assert result.late_escape_t == np.inf


@pytest.mark.parametrize(
    ("curve", "reason"),
    [
        (np.exp(-TIMES / 20), "no_escape"),
        (1 / (1 + TIMES), "no_escape"),
        (np.exp(-TIMES) + np.random.default_rng(0).lognormal(-5, 0.2, TIMES.size), "no_escape"),
        (draw_plateaus(np.array(1000.0)), "no_escape"),
        (0 * TIMES, "no_escape"),
        (np.where(TIMES < 9, 1, np.inf), "diverged"),
        (np.nan * TIMES, "unfinished"),
    ],
)
def test_curve_without_an_escape_gives_its_reason(curve, reason):
    result = compute_escape(np.tile(curve, (8, 1)))
    assert list(REASONS)[result.escape_t_reason.item()] == reason
    assert np.isnan([result.escape_t, result.escape_t_low, result.late_escape_t]).all()
