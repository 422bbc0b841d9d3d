"""Run the shipped sweeps, and draw the picture of each for the gallery: `make figures`."""

import sys
from pathlib import Path

import sgdsweep
import sgdsweep_dashboards as views

ROOT = Path(__file__).parent.parent
PICTURES = {
    "first": (views.risk, {"volterra": False}),
    "quickstart": (views.risk, {"spectrum": "ramp", "batch": 1}),
    "isotropic": (views.risk, {"overlay": "d", "process": "sgd"}),
    "diffusion": (views.risk, {"overlay": "process"}),
    "volterra": (views.concentration, {}),
    "million": (views.concentration, {}),
    "features": (views.risk, {"d": 16}),
    "stability": (views.stability, {}),
    "criticality": (views.stability, {}),
    "saturation": (views.saturation, {}),
    "momentum": (views.saturation, {}),
    "critical_batch": (views.budget, {}),
    "power_law": (views.scaling, {}),
    "optimizers": (views.scaling, {}),
    "frontier": (views.frontier, {}),
    "phases": (
        views.explore,
        {"variable": "frontier/predicted_risk_exponent", "x": "spectrum_alpha"},
    ),
    "adam": (views.risk, {"basis": "eigen", "batch": 4, "volterra": False}),
    "sign_frontier": (views.frontier, {"overlay": "optimizer", "signal": "power_law(beta=1.1)"}),
    "shift": (
        views.explore,
        {"variable": "expected_risk", "x": "preconditioner_power"}
        | {"test_spectrum": "shifted", "overlay": "schedule"},
    ),
    "past_the_limit": (views.explore, {"variable": "stability/final_risk", "x": "gamma"}),
    "schedules": (views.scaling, {}),
    "optimal": (views.schedule, {"schedule": "optimal", "overlay": "signal", "log_step": True}),
    "seesaw": (views.schedule, {"optimizer": "sgd", "batch": 16, "overlay": "batch_schedule"}),
    "averaging": (views.risk, {}),
    "logistic": (views.risk, {"overlay": "d"}),
    "phase_retrieval": (views.risk, {"overlay": "d"}),
    "robust": (views.risk, {"observable": "distance", "noise": "heavy"}),
    "plateau": (views.risk, {"overlay": "d"}),
    "overparameterized": (views.explore, {"variable": "stability/final_risk", "x": "model_width"}),
    "staircase": (views.overlaps, {}),
    "xor": (views.risk, {"trials": True, "log_y": False, "ylim": (0.2, 0.72)}),
    "passes": (views.training, {}),
    "odd_digits": (views.training, {}),
    "digits": (views.risk, {}),
    "own_spectrum": (views.spectrum, {}),
    "muon": (
        views.explore,
        {
            "variable": "stability/final_risk",
            "x": "batch",
            "overlay": "optimizer",
            "spectrum": "power_law(alpha=2.0)",
        },
    ),
    "softmax_digits": (views.risk, {"overlay": "optimizer"}),
    "parameter_free": (
        views.explore,
        {
            "variable": "stability/final_risk",
            "x": "learning_rate",
            "overlay": "optimizer",
            "schedule": "linear",
        },
    ),
}

for name in sys.argv[1:] or PICTURES:
    print(name, flush=True)
    view, settings = PICTURES[name]
    sweep = sgdsweep.Sweep.from_toml(ROOT / f"sweeps/{name}.toml")
    tree = sgdsweep.run(sweep, ROOT / f"data/{name}.zarr")
    views.export(view(tree, **settings), ROOT / f"docs/images/{name}.png", heading=False)
