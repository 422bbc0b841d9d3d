"""The frontier's exponents as d → ∞, from Paquette, Paquette, Xiao and Pennington (2024)."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.grid.axes import AXES
from sgdsweep.reduce.masks import has_kind
from sgdsweep.store.metadata import get_spec
from sgdsweep.store.schema import PHASES

# The theorem is about these kinds, without noise, and allows any value of the free axes. Every
# other axis, and so any new one, has to be at its default.
_KINDS = {
    "spectrum": ["power_law"],
    "signal": ["power_law"],
    "embedding": ["random_features", "equivalent"],
}
_FREE_AXES = {"d", "batch", "horizon", "signal_scale", "stability_fraction", "rule_fraction"}


def classify_phase(alpha: float, beta: float) -> tuple[str, float, float]:
    """Return the phase, and the exponents of the best risk and of the best d in flops."""
    p = alpha + 2 * beta - 1
    if not (p > 0 and alpha > 0):
        return "none", math.nan, math.nan
    if beta <= 0.5:
        return ("Ia", -p / (alpha + 1), 1 / (alpha + 1)) if alpha >= 1 else ("Ib", -p / 2, 0.5)
    if alpha >= 1 and beta < alpha / 2:
        return "II", -p / (alpha + 2 * beta), 2 * beta / (alpha + 2 * beta)
    if alpha >= 1:
        return "III", 1 / (2 * alpha) - 1, 0.5
    if alpha >= 2 - math.sqrt(2):
        return "IVa", -alpha / 2, 0.5
    if alpha >= 0.5:
        n = 4 * beta - alpha - 2 * alpha * beta
        return "IVb", -(1 - alpha) * p / n, (2 * beta - alpha) / n
    m = 3 * alpha + 4 * beta - 2 * alpha * beta - 2
    return "Ic", -alpha * p / m, p / m


def _theorem_applies(data: xr.Dataset) -> Any:
    """Mark plain noiseless SGD on random features of a power law, at a fraction of its limit."""
    grid = get_spec(data).get("grid", {})
    if "sigma" not in grid:
        return xr.DataArray(False)
    mask = (data["sigma"] == 0) & (data["process"] != "gd")
    for key in grid.keys() - _FREE_AXES - {"sigma"}:
        if AXES[key].kinds:
            mask = mask & has_kind(data, key, *_KINDS.get(key, [AXES[key].default]))
        else:
            mask = mask & (data[key] == AXES[key].default)
    return mask


def compute_published_exponents(data: xr.Dataset, sizes: Mapping[Any, int]) -> dict[str, Any]:
    """Return `phase` and both asymptotic exponents, with the dimensions `sizes`."""

    def encode_phase(alpha: float, beta: float) -> tuple[int, float, float]:
        name, risk, d = classify_phase(alpha, beta)
        return PHASES.index(name), risk, d

    applies = _theorem_applies(data).variable
    applies = applies.all([dim for dim in applies.dims if dim not in sizes])
    alpha, beta = (
        data.variables.get(name, xr.Variable((), np.nan)).where(applies).set_dims(sizes).values
        for name in ("spectrum_alpha", "signal_beta")
    )
    names = "phase", "asymptotic_risk_exponent", "asymptotic_d_exponent"
    with np.errstate(invalid="ignore"):  # NaN is compared
        arrays = np.vectorize(encode_phase, otypes=[np.int64, float, float])(alpha, beta)
    return {
        name: xr.Variable(tuple(sizes), values) for name, values in zip(names, arrays, strict=True)
    }
