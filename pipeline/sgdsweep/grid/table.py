"""The tables of a spec: the top level, and [grid], whose keys are the axes."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    Field,
    InstanceOf,
    ValidationInfo,
    WrapValidator,
    create_model,
    field_validator,
)

from sgdsweep.grid.axes import AXES, Axis, get_keys
from sgdsweep.methods.observables import ObservableDefinition
from sgdsweep.problem.spectra import Dataset, InputSpectrum
from sgdsweep.spec.base import (
    AcceptsScalar,
    AcceptsWholeFloat,
    Choice,
    Fraction,
    Lowercased,
    NonEmptyList,
    Positive,
    SpecTable,
    expand_choice,
    is_array,
    make_word_validator,
    round_significant,
)
from sgdsweep.spec.processes import OBSERVABLES, PROCESSES, Observable
from sgdsweep.spec.time import Time
lazy from sgdsweep.problem.sources import measure_source

_ALIASES = {"b": "batch", "lr": "learning_rate", "eta": "learning_rate", "dim": "d"}


class Range(SpecTable):
    """A table such as `{start = 1, stop = 8, num = 4}`, which stands for a list of numbers."""

    start: float
    stop: float
    num: Annotated[int, Field(ge=1, le=10**6), AcceptsWholeFloat]
    spacing: Annotated[Literal["linear", "log"], Lowercased] = "linear"

    @classmethod
    def suggest_key(cls, key: str) -> str:
        return "give the number of values as 'num'" if key == "step" else super().suggest_key(key)

    def list_values(self) -> list[float]:
        if self.spacing == "log" and min(self.start, self.stop) <= 0:
            raise ValueError("log spacing needs start and stop above 0")
        space = np.geomspace if self.spacing == "log" else np.linspace
        return [float(value) for value in space(self.start, self.stop, self.num)]


class ScalarAxis(list[Any]):
    """An axis given as a single value. It is a scalar coordinate, and not a dimension."""


def _parse_choices(axis: Axis, entries: list[Any], context: Any = None) -> list[Choice]:
    """Return the values of an axis of kinds. An entry with lists gives several."""
    is_square = all(is_array(row) and len(row) == len(entries) > 1 for row in entries)
    if axis.key == "spectrum" and is_square and np.allclose(entries, np.transpose(entries)):
        raise ValueError("this is a matrix; give its eigenvalues, numpy.linalg.eigvalsh(matrix)")
    choices = [choice for entry in entries for choice in expand_choice(entry, axis.kinds, context)]
    label, count = Counter(choice.label for choice in choices).most_common(1)[0]
    if count > 1:
        raise ValueError(f"two entries are labelled {label!r}; remove or rename one")
    return choices


def _resolve_all(key: str, info: ValidationInfo) -> int:
    """Return what "all" means for `key`: the inputs' d, or their rows that are not held out."""
    spectra, is_d = info.data.get("spectrum", []), key == "d"
    if not spectra or not all(isinstance(s, InputSpectrum if is_d else Dataset) for s in spectra):
        kinds = "a file, an array or a dataset" if is_d else "a dataset"
        raise ValueError(f'"all" needs every spectrum to be {kinds}')
    context: dict[str, Any] = info.context or {}
    if "sizes" not in context:  # so that both keys share one reading of each table
        context["sizes"] = list(map(measure_source, spectra))
    sizes = {int(getattr(size, key)) for size in context["sizes"]}
    if len(sizes) > 1:
        raise ValueError(f'"all" is not one number, as the spectra have the sizes {sorted(sizes)}')
    return sizes.pop()


class _GridTable(SpecTable):
    """Each key holds the list of its values, which is empty if the key is not given."""

    @classmethod
    def suggest_key(cls, key: str) -> str:
        if key in Spec.model_fields.keys() - {"grid", "time"}:
            return "move it to the top of the file, above [grid]"
        return super().suggest_key(_ALIASES.get(key, key))

    @field_validator("*", mode="wrap")
    @classmethod
    def _validate_axis(cls, given_values: Any, validate: Any, info: ValidationInfo) -> list[Any]:
        axis = AXES[str(info.field_name)]
        is_list = isinstance(given_values, list) and not (axis.kinds and is_array(given_values))
        has_matrices = any(not model.is_vector for model in info.data.get("model", ()))
        takes_matrix = has_matrices and axis.key in ("signal", "init")
        if takes_matrix and is_list and given_values and all(map(is_array, given_values)):
            # The entries are the rows of one matrix.
            given_values, is_list = {"kind": "array", "values": given_values}, False
        entries = given_values if is_list else [given_values]
        if not entries:
            raise ValueError("the list is empty; give at least one value")
        if axis.kinds:
            values: list[Any] = _parse_choices(axis, entries, info.context)
        else:
            is_integer = axis.is_integer and not axis.replaces
            if isinstance(given_values, Mapping):
                is_list, entries = True, Range.model_validate(given_values).list_values()
                entries = list(map(round, entries)) if is_integer else entries
            if axis.key in ("d", "samples"):
                size = partial(_resolve_all, axis.key, info)
                entries = [size() if str(entry).lower() == "all" else entry for entry in entries]
            values = sorted({v if is_integer else round_significant(v) for v in validate(entries)})
        return values if is_list or len(values) > 1 else ScalarAxis(values)


def _make_field(axis: Axis) -> Any:
    """Return the type and the default of the pydantic field for `axis`."""
    values: Any = list
    required = axis.key in ("spectrum", "d")
    return values[axis.value_type or InstanceOf[Choice]], ... if required else []


GridTable: Any = create_model(
    "GridTable", __base__=_GridTable, **{key: _make_field(axis) for key, axis in AXES.items()}
)


_Process = Annotated[str, make_word_validator(PROCESSES)]
_Unique = AfterValidator(lambda words: list(dict.fromkeys(words)))
_Sorted = AfterValidator(lambda values: sorted(set(map(round_significant, values))))
_NotNegative = Annotated[float, Field(ge=0)]
_TUNING_CRITERIA = ("final_risk", "final_median", "steps")


def _validate_observable(entry: Any, validate_name: Any) -> Any:
    if isinstance(entry, ObservableDefinition):
        return entry.create_observable()
    if callable(entry):
        raise ValueError(f"{entry!r:.60} needs the decorator @sgdsweep.observable")
    return entry if isinstance(entry, Observable) else validate_name(entry)


_Observable = Annotated[str, make_word_validator(OBSERVABLES), WrapValidator(_validate_observable)]


def _validate_fit_window(ends: list[float]) -> list[float]:
    if ends and (len(ends) != 2 or ends[0] >= ends[1]):
        raise ValueError("give a low and a high time, such as [1e3, 1e6]")
    return list(map(round_significant, ends))


class Spec(SpecTable):
    """The whole spec, before its axes are checked against each other."""

    trials: Annotated[int, Field(ge=0, le=10**6), AcceptsWholeFloat]
    seed: Annotated[int, Field(ge=0, lt=2**63), AcceptsWholeFloat] = 0
    processes: Annotated[NonEmptyList[_Process], _Unique] = ["sgd", "homogenized"]
    observables: NonEmptyList[_Observable] = ["risk"]
    targets: Annotated[list[Positive], Field(max_length=1000), AcceptsScalar, _Sorted] = []
    quantiles: Annotated[NonEmptyList[Fraction], Field(max_length=101), _Sorted] = [0.1, 0.5, 0.9]
    tune: Annotated[str, make_word_validator(_TUNING_CRITERIA)] = "final_risk"
    fresh_problems: bool = False
    engine: Annotated[str, Lowercased] = "auto"
    fit_window: Annotated[list[_NotNegative], AfterValidator(_validate_fit_window)] = []
    grid: GridTable
    time: Time

    @classmethod
    def suggest_key(cls, key: str) -> str:
        for name, table in ("grid", GridTable), ("time", Time):
            if key in table.model_fields:
                return f"move it under [{name}]"
        return super().suggest_key(key)


def get_given_axes(table: Any) -> dict[str, list[Any]]:
    """Return the values of each given key. Raises ValueError if two keys set one parameter."""
    given_values = {key: getattr(table, key) for key in AXES if key in table.model_fields_set}
    for parameter in AXES:
        keys = [key for key in get_keys(parameter) if key in given_values]
        if len(keys) > 1:
            raise ValueError(f"grid: {' and '.join(keys)} are both given; keep one")
        if parameter == "gamma" and not keys:
            raise ValueError(
                f"grid: no step size is given; set one of {', '.join(get_keys('gamma'))}"
            )
    return given_values


def add_default_axes(given_values: Mapping[str, list[Any]], stop: float) -> dict[str, list[Any]]:
    """Return every axis in use, in the order of the dimensions. `stop` is the last time."""
    axes, given_parameters = {}, {AXES[key].parameter for key in given_values}
    for key, axis in AXES.items():
        default = round_significant(stop) if key == "horizon" else axis.default
        if key in given_values:
            axes[key] = given_values[key]
        elif default is not None and key not in given_parameters:
            axes[key] = ScalarAxis(_parse_choices(axis, [default]) if axis.kinds else [default])
    # Under another loss than the squared one, a table supplies its own labels by default.
    is_table = all(getattr(spectrum, "target", None) is not None for spectrum in axes["spectrum"])
    needs_labels = not all(loss.is_squared for loss in axes["loss"]) or all(
        model.takes_table_labels and not model.is_vector for model in axes["model"]
    )
    if is_table and "signal" not in given_values and needs_labels:
        axes["signal"] = ScalarAxis(_parse_choices(AXES["signal"], ["fitted"]))
    if any(signal.sets_sigma for signal in axes["signal"]):
        axes.pop("sigma", None)
    return axes
