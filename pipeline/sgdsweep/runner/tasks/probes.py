"""Probes: extra records around the update at which a cell's mean risk settles at each target.

They resolve that update finely, whatever times the spec records.
"""

from collections.abc import Sequence
from itertools import groupby
from weakref import WeakKeyDictionary

import numpy as np
from dask.base import tokenize

from sgdsweep.arrays import Floats, Ints
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.problem.problem import Problem
from sgdsweep.simulate.engine import TrialEngine
from sgdsweep.spec.time import compute_probe_steps
from sgdsweep.theory.predictors import select_predictor
from sgdsweep.tuning.pilots import PilotTrials

# Every task of a cell's trials needs the pilots' answer, so each worker caches it.
_pilot_cache: WeakKeyDictionary[Problem, dict[str, Floats]] = WeakKeyDictionary()


def choose_probe_steps(problem: Problem, config: TrialConfig, cells: Sequence[Cell]) -> Ints:
    """Return the updates to probe for one process, with shape `(cell, target, probe)`."""
    predicted: list[Floats | None] = []
    for predictor, group in groupby(cells, lambda cell: select_predictor(config, cell)):
        predicted += predictor.predict_settled_steps(problem, config, list(group))
    settled_steps = [
        _get_pilot_steps(problem, config, cell) if steps is None else steps
        for cell, steps in zip(cells, predicted, strict=True)
    ]
    return compute_probe_steps(
        np.array(settled_steps), np.array([c.moving_steps[-1:] for c in cells])
    )


def run_with_probes(
    engine: TrialEngine, problem: Problem, config: TrialConfig, cells: list[Cell], trials: range
) -> dict[str, Floats]:
    """Return the result of `engine.run_trials`, with the risks at the probes as "probe_risk"."""
    probes, time_count = choose_probe_steps(problem, config, cells), cells[0].steps.size
    # An engine takes one ascending list of updates, so the probes are sorted in among the times.
    steps = np.hstack([[cell.moving_steps for cell in cells], probes.reshape(len(cells), -1)])
    ranks = np.argsort(np.argsort(steps, kind="stable"))
    merged = [cell._replace(steps=row) for cell, row in zip(cells, np.sort(steps), strict=True)]
    values = engine.compute_trials(problem, config, merged, trials)

    def select_times(name: str, times: Ints) -> Floats:
        return np.stack([curves[:, each] for curves, each in zip(values[name], times, strict=True)])

    probe_risks = select_times("risk", ranks[:, time_count:])
    values["probe_risk"] = probe_risks.reshape(len(cells), len(trials), *probes.shape[1:])
    return values | {name: select_times(name, ranks[:, :time_count]) for name in config.observables}


def _get_pilot_steps(problem: Problem, config: TrialConfig, cell: Cell) -> Floats:
    cache, key = _pilot_cache.setdefault(problem, {}), tokenize(cell, config.with_risk_only())
    if key not in cache:
        cache[key] = PilotTrials(problem, config, cell).estimate_settled_steps(config.targets)
    return cache[key]
