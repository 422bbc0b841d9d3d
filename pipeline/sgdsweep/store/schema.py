"""The variables of a store. `variables.toml` declares each once, for the code and the docs."""

import functools
import json
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.grid.axes import AXES
from sgdsweep.spec.processes import OBSERVABLES, Observable

FORMAT_VERSION = 4
# Raise it when a prediction or reduction changes its value. The next run then recomputes them all.
THEORY_VERSION = 6
# A part is a set of variables that are computed and written together. These three share the root
# group; each other part is the group of its name. Two of them have a flag for what is finished.
ROOT_PARTS = ("trials", "predictions", "limits")
FLAGS = {"trials": "done", "predictions": "predicted"}
BACKUP_GROUP = "spectra"  # every store has it, and it keeps a copy of the root's attributes
BOOKKEEPING = "predicted"  # a variable that every store has; its directory has the log files too
# An array with its own name in this attribute is managed, although the name could be the user's.
NAME_ATTR = "sgdsweep_name"

_FILL = {"float64": np.nan, "int64": -1, "bool": False}
_DECLARED = tomllib.loads(Path(__file__).with_name("variables.toml").read_text("utf-8"))
# Why a fit has no value, by the code that is stored beside it.
REASONS: dict[str, str] = _DECLARED.pop("reasons")
# What `predicted_risk` is, by the code in `prediction`.
PREDICTIONS: dict[str, str] = _DECLARED.pop("predictions_of")
PREDICTION_TITLES: dict[str, str] = _DECLARED.pop("prediction_titles")
ENGINE_NAMES = ("numba", "jax", "other")  # by the code in `engine`
PHASES = ("none", "Ia", "Ib", "Ic", "II", "III", "IVa", "IVb")  # by the code in `phase`
COORDINATES: dict[str, dict[str, str]] = {
    name: {"long_name": long_name, "description": description}
    for name, (long_name, description) in (
        {key: (axis.long_name, axis.description) for key, axis in AXES.items()}
        | _DECLARED.pop("coordinates")
    ).items()
}
OBSERVABLE_COORDINATES: dict[str, str] = _DECLARED.pop("observable_coordinates")
PARTS = tuple(_DECLARED)
REDUCED_PARTS = tuple(part for part in PARTS if part not in (*ROOT_PARTS, BACKUP_GROUP))
_PART_AXES = {
    "limits": [key for key, axis in AXES.items() if axis.affects_stability_limit],
    "spectra": [key for key, axis in AXES.items() if axis.affects_problem],
}


class VariableSchema(NamedTuple):
    """The declaration of one stored variable."""

    name: str
    long_name: str
    description: str
    extra: tuple[str, ...]  # its dimensions after the grid's
    without: tuple[str, ...]  # grid dimensions that it does not have
    dtype: str
    predicted: bool  # whether a reduction gives it without any trials
    across: str  # if set, it exists only where its reduction runs along this axis
    observable: Observable | None = None  # the one that it holds or summarizes

    @property
    def is_basic(self) -> bool:
        """Whether its name alone identifies it. Any other has the attribute NAME_ATTR."""
        return self.observable is None or self.observable.is_basic

    def get_dims(self, grid_dims: Sequence[str]) -> tuple[str, ...]:
        """Return its dimensions in a store whose grid has `grid_dims`."""
        return (*(dim for dim in grid_dims if dim not in self.without), *self.extra)

    @property
    def codes(self) -> Collection[str]:
        """The meaning of each value, if the values are integer codes."""
        if self.name.endswith("_reason"):
            return REASONS
        codes = {"prediction": tuple(PREDICTIONS), "phase": PHASES, "engine": ENGINE_NAMES}
        return codes.get(self.name, ())

    @property
    def attrs(self) -> dict[str, Any]:
        attrs = {"long_name": self.long_name, "description": self.description}
        if self.codes:  # as the CF conventions have it, counting from 0
            attrs["flag_meanings"] = " ".join(self.codes)
        return attrs if self.is_basic else attrs | {NAME_ATTR: self.name}

    @property
    def fill(self) -> Any:
        """The value that it has until it is computed."""
        return _FILL[self.dtype]


def _expand_entry(part: str, name: str, entry: Any, **fields: str) -> Iterator[VariableSchema]:
    """Yield the variables of an entry of variables.toml. `fields` fills its templates."""
    omitted, axes = entry.get("without", "").split(), _PART_AXES.get(part, AXES)
    variable = VariableSchema(
        name.format(**fields),
        entry["long_name"].format(**fields),
        entry["description"].format(**fields),
        extra=tuple(entry.get("dims", "").split()),
        without=tuple(
            key for key, axis in AXES.items() if axis.parameter in omitted or key not in axes
        ),
        dtype=entry.get("dtype", "float64"),
        across=entry.get("across", ""),
        predicted=entry.get("predicted", False),
    )
    family = [variable]
    if entry.get("twin"):
        family.append(
            variable._replace(
                name=f"predicted_{variable.name}",
                long_name=f"predicted {variable.long_name}",
                description=f"The same as {variable.name}, from predicted_risk.",
                predicted=True,
            )
        )
    yield from family
    for end in ("low", "high") if entry.get("interval") else ():
        yield variable._replace(
            name=f"{variable.name}_{end}",
            long_name=f"{variable.long_name}, {end}",
            description=f"The {end} end of the 95% interval of {variable.name}.",
        )
    for fit in family if entry.get("reason") else ():
        yield fit._replace(
            name=f"{fit.name}_reason",
            long_name=f"reason for no {fit.long_name}",
            description=f"Why {fit.name} is NaN, as a code; 0 if it is not.",
            dtype="int64",
        )


def get_variables(part: str, observables: Iterable[Observable] = ()) -> dict[str, VariableSchema]:
    """Return a part's variables by name, for `observables` or else for every built-in one."""
    return _expand_part(part, tuple(observables or OBSERVABLES.values()))


@functools.lru_cache(maxsize=256)
def _expand_part(part: str, observables: tuple[Observable, ...]) -> dict[str, VariableSchema]:
    variables: list[VariableSchema] = []
    for name, entry in _DECLARED[part].items():
        for x in observables if "{x}" in name else ():
            if x.name not in entry.get("only", [x.name]):
                continue
            fields = {"x": x.name, "long": x.long_name, "formula": x.formula}
            variables += (
                v._replace(extra=v.extra + x.dims, observable=x)
                for v in _expand_entry(part, name, entry, **fields)
            )
        for each in () if "{x}" in name else entry.get("each", [""]):
            variables += _expand_entry(part, name, entry, each=each)
    return {variable.name: variable for variable in variables}


def encode_observables(
    observables: Mapping[str, Observable], sizes: Mapping[str, Mapping[str, int]]
) -> str:
    """Return the attribute `observables`, which describes each observable that has `sizes`."""
    keys = "long_name", "formula", "digest", "source"
    return json.dumps(
        {
            n: {key: getattr(observables[n], key) for key in keys} | {"sizes": sizes[n]}
            for n in sizes
        }
    )


def get_observables(attrs: Mapping[Any, Any]) -> dict[str, Observable]:
    """Return the built-in observables and those of the store with `attrs`, without functions."""
    return OBSERVABLES | {
        name: Observable(name, dims=tuple(entry.pop("sizes")), **entry)
        for name, entry in json.loads(attrs.get("observables", "{}")).items()
    }


def get_parameter_attrs(axis: str, parameter: str) -> dict[str, str]:
    """Return the attributes of the coordinate AXIS_PARAMETER."""
    description = f"The {axis}'s {parameter}; NaN for kinds without it."
    return {"long_name": f"{axis} {parameter}", "description": description}


def filter_observables(
    names: Collection[Any], attrs: Mapping[Any, Any] = frozendict()
) -> list[str]:
    """Return those of `names` that are observables of the store with `attrs`, in order."""
    return [name for name in get_observables(attrs) if name in names]


def get_group(part: str) -> str:
    """Return the path of the group that holds `part`."""
    return "" if part in ROOT_PARTS else part


def get_node_path(part: str, name: str) -> str:
    """Return the path of the array `name` of a part or a group."""
    return f"{get_group(part)}/{name}".lstrip("/")


GROUPS = tuple(dict.fromkeys(map(get_group, PARTS)))
DECLARED_NODES = frozendict(
    (get_node_path(part, name), variable)
    for part in PARTS
    for name, variable in get_variables(part).items()
    if variable.is_basic
)
