"""Draw the README's opening figure, of trials beside their predictions: `make figures`."""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

import sgdsweep

TRIAL_COUNT = 16
POWER_LAW = {
    "spectrum": {"kind": "power_law", "alpha": 1.0},
    "signal": {"kind": "power_law", "beta": 0.25},
    "d": 512,
    "batch": 16,
    "sigma": 0.2,
}
LOG_TIME = {"clock": "step", "stop": 10_000, "spacing": "log", "start": 10, "points": 74}
NETWORK = {
    "spectrum": "isotropic",
    "model": {"kind": "two_layer", "width": 2},
    "init": {"kind": "random", "overlap": 0.1},
    "d": 5_000,
}
# For each panel: its title, the grid, the time, and the dimension to overlay with its label.
PANELS = [
    (
        "SGD, and its exact mean",
        POWER_LAW | {"learning_rate": [0.02, 0.1, 0.3]},
        LOG_TIME,
        ("learning_rate", "η = {}"),
    ),
    (
        "Adaptive optimizers, and their mean field",
        POWER_LAW | {"optimizer": ["adam", "sign", "adagrad"], "learning_rate": 0.003},
        LOG_TIME,
        ("optimizer", "{}"),
    ),
    (
        "A two-layer network, and its limit d → ∞",
        NETWORK | {"gamma": [0.5, 1.0, 1.5]},
        {"stop": 120, "points": 73},
        ("gamma", "γ = {}"),
    ),
]


def draw_sweep(ax, tree, dimension, label):
    """Draw the band, trial mean and prediction of `tree` for each value along `dimension`."""
    for index, value in enumerate(tree[dimension].values):
        cell, colour = {dimension: value}, f"C{index}"
        prediction = tree["predicted_risk"].sel(cell).squeeze()
        bands = tree["bands"].to_dataset().sel(cell).squeeze()
        quantiles, mean = bands.risk_quantile, bands.risk_mean[1::3]
        ax.fill_between(
            bands.t, quantiles.sel(q=0.1), quantiles.sel(q=0.9), color=colour, alpha=0.2, lw=0
        )
        ax.plot(prediction.t, prediction, color=colour, lw=1.2, label=label.format(value))
        ax.plot(mean.t, mean, "o", color=colour, markersize=4, markerfacecolor="white")


figure, axes = plt.subplots(1, len(PANELS), figsize=(11.5, 3.4), layout="constrained")
for ax, (title, grid, time, overlay) in zip(axes, PANELS, strict=True):
    sweep = sgdsweep.Sweep(trials=TRIAL_COUNT, processes=["sgd"], grid=grid, time=time)
    with tempfile.TemporaryDirectory() as directory:
        draw_sweep(ax, sgdsweep.run(sweep, directory), *overlay)
    if time is LOG_TIME:
        ax.set(xscale="log", xlim=(time["start"], time["stop"]), xlabel="updates")
    else:
        ax.set(xlabel="updates / d")
    ax.set_yscale("log")
    ax.set_title(title, fontsize=11)
    ax.legend(frameon=False)
axes[0].set_ylabel("excess risk")
figure.savefig(Path(__file__).parent / "images/readme.png", dpi=130)
