"""Record what failed in a run."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sgdsweep.errors import RunError
from sgdsweep.grid.cells import Cells
from sgdsweep.runner.planning.work_items import WorkItem
from sgdsweep.runner.tasks.functions import describe_error

MAX_FAILED_TASKS = 6  # of one part before its first success; then the run stops
_MAX_RECORDS = 100


class FailureLog:
    """Counts the failed cells and trials, and keeps a record of the first failures."""

    def __init__(self, cells: Cells | None) -> None:
        self._cells = cells
        self._failed_task_counts: Counter[str] = Counter()
        self._succeeded_parts: set[str] = set()
        self.count = self._trial_count = 0
        self.records: list[dict[str, Any]] = []

    def record_success(self, part: str, errors: Sequence[tuple[WorkItem, str]]) -> None:
        """Record a task that succeeded, except for the cells in `errors`."""
        self._succeeded_parts.add(part)
        for item, error in errors:
            self._record_failure(part, item, error)

    def record_task_failure(
        self, part: str, items: Sequence[WorkItem], error: BaseException
    ) -> None:
        """Record a task that failed in all retries. Raises RunError if all such tasks fail."""
        cause = describe_error(error)
        cells = [item.select_cell(cell) for item in items for cell in range(len(item.cell_indices))]
        for cell in cells:
            self._record_failure(part, cell, cause)
        if not cells:
            self._record_failure(part, None, cause)
        self._failed_task_counts[part] += bool(items) and part not in self._succeeded_parts
        if self._failed_task_counts[part] >= MAX_FAILED_TASKS:
            raise RunError(f"stopped, as every task of {part} fails: {cause}")

    def _record_failure(self, part: str, item: WorkItem | None, error: str) -> None:
        trial_count = item.trial_count if item else 0
        self.count, self._trial_count = self.count + 1, self._trial_count + trial_count
        if len(self.records) < _MAX_RECORDS:
            cell = self._cells.get_labels(item.cell_indices[0]) if item and self._cells else {}
            if item and self._cells and item.process is not None:
                cell["process"] = self._cells.sweep.processes[item.process]
            self.records.append({"work": part, "cell": cell, "trials": trial_count, "error": error})

    def get_attrs(self) -> dict[str, Any]:
        """Return the store's attributes for these failures."""
        return {"failed_trials": self._trial_count, "failures": json.dumps(self.records)}
