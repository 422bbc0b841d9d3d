"""What a reduction declares. The store, the runner, the findings and the views all follow it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from sgdsweep.arrays import Labelled
from sgdsweep.errors import InputError
from sgdsweep.grid.axes import AXES, find_dim
from sgdsweep.reduce.masks import shares_random_matrix
from sgdsweep.spec.base import to_list
from sgdsweep.store import legacy_formats, schema
from sgdsweep.store.metadata import get_spec

type Spec = Mapping[str, Any]
type Sizes = Mapping[Any, int]
type Results = Mapping[str, Labelled]

ALL_OBSERVABLES = "{x}"  # as an input, it stands for each observable of the store
# For each variable of the trials, a prediction with the same dimensions but `trial`.
_PREDICTED_TWINS = {
    "risk": "predicted_risk",
    "distance": "expected_distance",
    "steps_to_target": "expected_steps",
    "probe_risk": "probe_step",
}


class Requirement(NamedTuple):
    """Something that a sweep must have for a reduction to apply."""

    text: str  # completes "needs a sweep with ..."
    is_met: Callable[[Spec], bool]


def count_values(spec: Spec, parameter: str) -> int:
    """Return how many values of `parameter` the grid has; 0 if it has no such axis."""
    key = find_dim(parameter, spec["grid"])
    return len(to_list(spec["grid"][key])) if key else 0


def require_clock(clock: str) -> Requirement:
    """Return the requirement that `time.clock` is `clock`."""
    return Requirement(f"the {clock} clock", lambda spec: spec["time"]["clock"] == clock)


TRIALS = Requirement("trials", lambda spec: spec["trials"] > 0)
THREE_BATCH_SIZES = Requirement("three batch sizes", lambda spec: count_values(spec, "batch") >= 3)


def spans_horizons(sizes: Sizes) -> bool:
    """Return whether there are enough horizons for a fit across them."""
    return sizes.get("horizon", 0) >= 3


def reduce_along(*parameters: str, horizons: bool = False) -> Callable[[Spec, Sizes], list[str]]:
    """Return a `get_reduced_dims` for `parameters`, and for `horizons` if there are three."""

    def get_reduced_dims(spec: Spec, sizes: Sizes) -> list[str]:
        dims = [dim for parameter in parameters if (dim := find_dim(parameter, sizes))]
        return [*dims, "horizon"] if horizons and spans_horizons(sizes) else dims

    return get_reduced_dims


class Fit(NamedTuple):
    """A result that the findings report: the names of a measured variable and its prediction."""

    title: str
    measured: str
    predicted: str
    reports_prefactor: bool = False  # of a power law, beside its exponent


@dataclass(frozen=True)
class Reduction:
    """A function from the root's variables to those of one group, with what callers need of it."""

    function: Callable[..., Results]
    inputs: tuple[str, ...]  # the variables of the root that it reads, if the store has them
    requirements: tuple[Requirement, ...] = ()
    # The grid dimensions that it reduces, and of which one task therefore needs every value.
    get_reduced_dims: Callable[[Spec, Sizes], list[str]] = field(default=reduce_along())
    required_dims: tuple[str, ...] = ("t",)  # parameters that a selection must keep as dimensions
    fits: tuple[Fit, ...] = ()
    title: str = ""  # of a table that holds several of its fits
    prediction_title: str = ""  # if its predictions do not come from predicted_risk
    columns: Mapping[str, str] = frozendict()  # further variables of that table, by heading
    list_notes: Callable[[Spec], list[str]] = lambda spec: []  # printed beneath that table
    caveats: Mapping[str, str] = frozendict()  # by flag; each completes "3 of 8 ..."

    @property
    def name(self) -> str:
        return self.function.__name__

    def get_missing_requirement(self, spec: Spec) -> str | None:
        """Return what `spec` lacks for this reduction, or None if it applies."""
        return " and ".join(r.text for r in self.requirements if not r.is_met(spec)) or None

    def get_input_names(self, available: Mapping[str, schema.VariableSchema]) -> list[str]:
        """Return the `available` variables to read, with the sources of any fallback."""
        fallbacks = legacy_formats.FALLBACKS
        absent = [name for name in self.inputs if name not in available and name in fallbacks]
        sources = [source for name in absent for source in fallbacks[name].sources]
        if ALL_OBSERVABLES in self.inputs:
            sources += [n for n, v in available.items() if v.observable and v.observable.name == n]
        return [name for name in dict.fromkeys([*self.inputs, *sources]) if name in available]

    def __call__(
        self, data: xr.Dataset | xr.DataTree, *options: Any, **keywords: Any
    ) -> xr.Dataset:
        """Reduce a store's root, what `predict` returned, or a selection of either.

        Raises:
            InputError: If `data` has dropped a dimension that the reduction needs.
        """
        data = data.to_dataset() if isinstance(data, xr.DataTree) else data
        if not isinstance(data, xr.Dataset):
            raise InputError(f"{self.name} takes a selection of the dataset, not of one variable")
        results = self.compute_variables(data, *options, **keywords)
        dims = {dim for values in results.values() for dim in values.dims}
        coords = data.coords.to_dataset().drop_dims(set(data.dims) - dims, errors="ignore")
        return xr.Dataset(results, coords.drop_vars(results, errors="ignore").coords)

    def compute_variables(self, data: xr.Dataset, *options: Any, **keywords: Any) -> Results:
        """Return the group's variables without the coordinates of `data`, which is faster.

        Results that `variables.toml` does not declare are dropped.
        """
        has_trials = any(name in data for name in schema.get_variables("trials"))
        needs_trials = has_trials or TRIALS in self.requirements
        for parameter in (*self.required_dims, *["trial"] * needs_trials):
            if data.sizes.get(dim := find_dim(parameter, data.dims) or parameter) == 0:
                raise InputError(f"the selection is empty along {dim!r}; widen it")
            if dim not in data.dims:
                raise InputError(
                    f"{self.name} needs {dim!r} in the selection; select a list to keep it"
                )
        data = legacy_formats.add_fallbacks(data, self.inputs)
        results = dict(
            self.function(data if has_trials else _add_blank_trial(data), *options, **keywords)
        )
        is_shared = shares_random_matrix(data).variable
        if is_shared.any() and "d" in self.get_reduced_dims(get_spec(data), data.sizes):
            # Trials on one matrix for each d understate the error of a result across d.
            for name, values in results.items():
                if name.endswith(("_low", "_high")) and "d" not in values.dims:
                    results[name] = values.where(~is_shared)
        declared = schema.get_variables(self.name, schema.get_observables(data.attrs).values())
        coords = (results.keys() & schema.COORDINATES) - declared.keys()
        return {name: results[name] for name in coords} | {
            name: _apply_schema(values, declared[name])
            for name, values in results.items()
            if name in declared and (has_trials or declared[name].predicted)
        }


def reduction(**fields: Any) -> Callable[[Callable[..., Results]], Reduction]:
    """Declare a function as the reduction of the group with its name.

    Args:
        **fields: The fields of `Reduction`, of which only `inputs` is required.

    Returns:
        A decorator. The `Reduction` that it returns keeps the function's docstring.

    >>> @reduction(inputs=("risk",), requirements=(TRIALS,))
    ... def lowest(data):
    ...     return {"lowest_risk": data.risk.min("t", skipna=False).variable}
    >>> lowest.get_missing_requirement({"trials": 0})
    'trials'
    """

    def declare(function: Callable[..., Results]) -> Reduction:
        result = Reduction(function, **fields)
        vars(result).update({key: getattr(function, key) for key in functools.WRAPPER_ASSIGNMENTS})
        vars(result)["__signature__"] = inspect.signature(function)
        return result

    return declare


def _add_blank_trial(data: xr.Dataset) -> xr.Dataset:
    """Add one unfinished trial, so that predictions alone need no code path of their own."""
    twins = {name: data[twin] for name, twin in _PREDICTED_TWINS.items() if twin in data}
    return data.assign(
        {name: xr.full_like(v, np.nan, float).expand_dims("trial") for name, v in twins.items()}
    )


def _apply_schema(values: Labelled, declared: schema.VariableSchema) -> Labelled:
    """Return `values` in the store's order of dimensions, with their attributes."""
    last = [dim for dim in (*AXES, *declared.extra) if dim in values.dims]
    values = values.transpose(*(dim for dim in values.dims if dim not in last), *last)
    values.attrs = declared.attrs
    return values
