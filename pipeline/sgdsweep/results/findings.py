"""What a store shows, as data. The terminal, notebooks, the dashboard and reports all print it."""

import functools
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import xarray as xr

from sgdsweep.reduce import list_missing_requirements
from sgdsweep.results.answer import Answer
from sgdsweep.results.answers import list_answers
from sgdsweep.results.caveats import Finding, evaluate_check, iter_caveats
from sgdsweep.results.fits import tabulate_fits
from sgdsweep.results.markup import render_answers
from sgdsweep.results.methods import write_methods
from sgdsweep.store.reading import StoreLike, ensure_tree, get_store_path
from sgdsweep.store.status import Status, get_status
from sgdsweep.store.store import Store


@dataclass(frozen=True, repr=False)
class Findings:
    """What `findings` returns. It prints as text, and renders as HTML in Jupyter."""

    store: Path
    tree: xr.DataTree
    status: Status
    check_passed: bool | None  # None if nothing was tested
    check: Finding | None  # None without trials
    answers: list[Answer]
    caveats: list[Finding]
    left_out: dict[str, str]  # what each missing group needs
    methods: str  # a paragraph that a paper can quote

    @property
    def state(self) -> str:
        """One of "complete", "running", "interrupted" and "failed"."""
        return self.status.state

    @property
    def remarks(self) -> list[Finding]:
        """The verdict of the check, and then the caveats."""
        return [self.check, *self.caveats] if self.check else self.caveats

    @functools.cached_property
    def fits(self) -> pd.DataFrame:
        """A row for each fit and cell."""
        return tabulate_fits(self.tree)

    def __repr__(self) -> str:
        state = [] if self.state == "complete" else [self.status.summary]
        return "\n".join([*state, *map(str, self.answers), *(each.text for each in self.remarks)])

    def _repr_html_(self) -> str:
        state = [] if self.state == "complete" else [Finding(self.status.summary)]
        return render_answers(self.answers, [*state, *self.remarks])


def findings(store: StoreLike) -> Findings:
    """Summarize a store: its state, its answers, the verdict of the check, its fits and caveats.

    Args:
        store: A store's path, or the whole tree that `open` or `run` returned.

    Returns:
        A `Findings`, which prints as `sgdsweep status` does.

    Raises:
        InputError: If `store` is not a readable store.

    >>> import tempfile, sgdsweep
    >>> grid = {"spectrum": "isotropic", "d": 8, "gamma": 1}
    >>> sweep = sgdsweep.Sweep(trials=0, grid=grid, time={"stop": 2})
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     findings(sgdsweep.run(sweep, f"{directory}/a.zarr")).answers[0].title
    'Excess risk at t = 2'
    """
    opened, tree = Store(get_store_path(store)), ensure_tree(store)
    status = get_status(opened)
    return Findings(
        opened.path,
        tree,
        status,
        *evaluate_check(tree),
        list_answers(tree, status.complete),
        list(iter_caveats(tree)),
        list_missing_requirements(opened.spec),
        write_methods(tree, status),
    )
