"""The cost of Muon's measured mean field, on one core."""

from benchmarks import timing

timing.pin_to_one_core()

import numpy as np

from benchmarks import workloads
from sgdsweep.theory.predictors import select_predictor

POWER_LAW = {"kind": "power_law", "alpha": 1.0}


def time_curves(d, output_spectrum):
    """Return the seconds for the first curve, and the most for one of seven further step sizes."""
    cells = workloads.build_cells(
        1e6,
        model={"kind": "bilinear", "output_spectrum": output_spectrum},
        spectrum=POWER_LAW,
        d=d,
        batch=16,
        optimizer="muon",
        learning_rate=np.geomspace(1e-5, 1e-3, 8).tolist(),
    )
    problem, config = cells.get_problem(0), cells.get_config(0)

    def predict(cell):
        curve = select_predictor(config, cell).predict_curve(problem, config, cell)
        assert not isinstance(curve, str), curve

    first, *others = (
        timing.time_call(lambda cell=cell: predict(cell))
        for cell in cells.build_cells(np.arange(8))
    )
    return first, max(others)


time_curves(128, "isotropic")  # imports JAX, and loads the solver
for name, spectrum in ("isotropic", "isotropic"), ("power-law", POWER_LAW):
    first, further = time_curves(256, spectrum)
    work = f"Muon's curve, 10⁶ updates, d = K = 256, {name} outputs"
    timing.report_value(work, timing.format_duration(first), "≤ 5 s", first <= 5)
    timing.report_value(
        "each further step size", timing.format_duration(further), "≤ 0.1 s", further <= 0.1
    )
