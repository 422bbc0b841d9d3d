"""Resolve a sweep into cells, and refuse it if it cannot be run."""

from typing import NamedTuple

from sgdsweep.grid.cells import Cells
from sgdsweep.grid.sweep import Sweep
from sgdsweep.runner.planning.cost import Costs, check_work_limits, estimate_costs
from sgdsweep.tuning.references import approximate_step_sizes, resolve_step_sizes


class CheckedGrid(NamedTuple):
    """A grid that the engines and predictors accept, and that is within the limits on work."""

    cells: Cells  # with their step sizes, unless tasks have to find those
    approximate_cells: Cells  # with cheap stand-ins for costly problems and step sizes
    costs: Costs


def check_grid(sweep: Sweep) -> CheckedGrid:
    """Return the cells of `sweep`. The cheapest checks come first.

    Raises:
        InputError: If a problem does not exist, no engine can run a cell, or the work is too large.
    """
    cells, costs = Cells(sweep), None
    if sweep.time.clock != "flow":  # the only clock whose update counts depend on the step sizes
        costs = _estimate_checked_costs(cells.with_placeholder_references())
    cells.check_problems()
    cells = cells if cells.reference_is_costly else resolve_step_sizes(cells)
    approximate_cells = approximate_step_sizes(cells)
    costs = costs or _estimate_checked_costs(approximate_cells)
    return CheckedGrid(cells, approximate_cells, costs)


def _estimate_checked_costs(cells: Cells) -> Costs:
    update_counts = cells.count_updates()
    cells.check_optimizers(int(update_counts.max()))
    costs = estimate_costs(cells, update_counts)
    check_work_limits(cells, costs)
    return costs
