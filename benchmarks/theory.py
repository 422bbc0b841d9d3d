"""The cost of one cell's predictions, on one core."""

from benchmarks import timing

timing.pin_to_one_core()

from dataclasses import replace

from benchmarks import baselines, workloads
from sgdsweep.methods.config import TrialConfig
from sgdsweep.theory.exact import means, predictions
from sgdsweep.theory.exact.cell_groups import iter_cell_groups

PROCESSES = ["sgd", "homogenized"]
QUESTION = TrialConfig(processes=PROCESSES)


def build_first_cell(stop=8, points=201, **keys):
    cells = workloads.build_cells(stop, points=points, clock="epoch", **keys)
    return cells.get_problem(0), cells.build_cells([0])


def copy_problem(problem):
    """A copy that no quadrature rule is cached for."""
    return replace(problem, levels=replace(problem.levels))


def compute_volterra_curve():
    _, group = next(iter_cell_groups(copy_problem(problem), cell))
    return means.compute_volterra_curve(group.quadrature, group, 1)


def prepare_prediction(problem, cell):
    return lambda: predictions.predict_cells(problem, cell, QUESTION)


problem, cell = build_first_cell(d=1024)
solver, curve, everything = timing.time_calls(
    lambda: baselines.solve_volterra_by_trapezoids(baselines.build_ramp(1024), 1.0, 8),
    compute_volterra_curve,
    lambda: predictions.predict_cells(copy_problem(problem), cell, QUESTION),
    rounds=40,
)
timing.report_speedup("Volterra curve, d = 1,024", curve, "trapezoids", solver, 2)
timing.report_time_ratio("all predictions of two processes", everything, "trapezoids", solver, 3)

usual, wide, long, longer = timing.time_calls(
    prepare_prediction(problem, cell),
    prepare_prediction(*build_first_cell(d=10**6)),
    prepare_prediction(*build_first_cell(d=1024, stop=1e3)),
    prepare_prediction(*build_first_cell(d=1024, stop=1e6)),
    rounds=20,
)
timing.report_time_ratio("all, d = 10⁶, after the first pass", wide, "d = 1,024", usual)
timing.report_time_ratio("all, 10⁶ updates", long, "8,192 updates", usual)
timing.report_time_ratio("all, 10⁹ updates", longer, "10⁶ updates", long)

for d in 32, 64, 128:
    theory, trials = timing.time_calls(
        prepare_prediction(*build_first_cell(d=d, points=51)),
        workloads.prepare_trials(8, 16, d=d, clock="epoch", processes=PROCESSES),
        rounds=40,
    )
    timing.report_time_ratio(f"all, d = {d}, 8 epochs, 51 times", theory, "16 trials", trials, 1)
