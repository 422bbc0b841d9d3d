"""Resolve a sweep into the cells, problems and settings that engines and predictors take."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import xarray as xr

from sgdsweep.arrays import Ints, Labelled
from sgdsweep.errors import InputError
from sgdsweep.grid import parameters
from sgdsweep.grid.axes import AXES, PARAMETERS, REFERENCES, Axis
from sgdsweep.grid.sweep import Sweep
from sgdsweep.methods.batch_schedules import ClockedSchedule, build_timeline
from sgdsweep.methods.cell import Cell, Method
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.models import Model
from sgdsweep.methods.piecewise_schedule import MAX_KNOTS, choose_knots, interpolate_schedule
from sgdsweep.methods.schedules import Optimal
from sgdsweep.problem.draws import create_generator
from sgdsweep.problem.features import Mixture
from sgdsweep.problem.problem import Problem
from sgdsweep.problem.problems import ProblemKey, Problems
from sgdsweep.spec.processes import Observable, WeightShape
from sgdsweep.spec.time import CLOCKS, to_last_update

MAX_OBSERVABLE_VALUES = 10**6  # of one observable, in one trial at one time
_CHECKED_UPDATES = 10_000
_PARAMETER_BITS = sorted(PARAMETERS)


class Cells:
    """The cells of a sweep, each identified by its flat index in the order of the store.

    Workers receive this object, and with it the contents of all input files. If the step size is a
    fraction of a reference γ, the package `tuning` has to supply that before `build_cells`.
    """

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.dims = sweep, sweep.dims
        self.sizes = {dim: len(sweep.axes[dim]) for dim in sweep.dims}
        self.shape, self.count = tuple(self.sizes.values()), math.prod(self.sizes.values())
        self.times = sweep.time.values()
        self.problems = Problems(
            sweep.axes, sweep.seed, training=sweep.has_training_set, fresh=sweep.fresh_problems
        )
        self.reference_name = parameters.get_reference_name(sweep)
        self._known_parameters: dict[str, Labelled] = {}
        if self.reference_name:
            dims = self.filter_dims(REFERENCES[self.reference_name])
            unknown = np.full([self.sizes[dim] for dim in dims], np.nan)
            self._known_parameters[self.reference_name] = xr.Variable(dims, unknown)
        # The factors of each optimal schedule at its knots, once they have been found.
        self.optimal_factors: Labelled | None = None
        if any(isinstance(schedule, Optimal) for schedule in sweep.axes["schedule"]):
            blank = np.full((*unknown.shape, MAX_KNOTS), np.nan)
            self.optimal_factors = xr.Variable((*dims, "knot"), blank)
        if sweep.axes["signal"][0].sets_sigma:
            self._known_parameters["sigma"] = self._compute_fitted_sigma()
        self.__setstate__({})

    @functools.cached_property
    def parameters(self) -> xr.Dataset:
        """A coordinate for each axis and parameter."""
        return parameters.resolve_parameters(self.sweep, self._known_parameters)

    def _compute_fitted_sigma(self) -> Labelled:
        axes = self.sweep.axes
        dims = self.filter_dims(lambda axis: axis.parameter in ("spectrum", "d", "embedding"))
        problems, (signal,) = self.problems.with_approximations(), axes["signal"]
        labels = itertools.product(axes["spectrum"], axes["d"], axes["embedding"])
        keys = (ProblemKey(spectrum.label, d, embedding.label) for spectrum, d, embedding in labels)
        sigmas = [problems.get_problem(key, signal).data.fitted_sigma for key in keys]
        return xr.Variable(dims, np.reshape(np.array(sigmas), [self.sizes[dim] for dim in dims]))

    @property
    def reference(self) -> Labelled | None:
        """The γ that the step-size axis is a fraction of."""
        return self._known_parameters.get(self.reference_name or "")

    def get_reference(self) -> Labelled:
        """Return `reference`, in a sweep that has one."""
        assert self.reference is not None
        return self.reference

    def with_placeholder_references(self) -> Self:
        """Return a copy whose reference γ is 1, for work that ignores the cells' step sizes."""
        if self.reference is None:
            return self
        return self.with_reference(self.reference.copy(data=np.ones(self.reference.shape)))

    @property
    def reference_is_costly(self) -> bool:
        """Whether tasks have to compute the reference γ. If so, it is stored."""
        is_tuned = self.reference_name == "gamma_best"
        return is_tuned or bool(self.reference_name and self.problems.has_costly_problems)

    def with_built_problems(self, built: Mapping[ProblemKey, Any]) -> Self:
        """Return a copy with the costly problems that other tasks have built."""
        return self._with_problems(self.problems.with_built(built)) if built else self

    def with_trial_problems(self, trial: int) -> Self:
        """Return a copy with the problem of `trial`, in a sweep with `fresh_problems`."""
        generator = create_generator(["problem", self.sweep.seed, trial])
        seed = int(generator.randint(2**62, dtype=np.int64))
        cells = self._with_problems(self.problems.with_seed(seed))
        cells.sweep = copy.replace(self.sweep, seed=seed, fresh_problems=False)
        return cells

    def with_approximate_problems(self) -> Self:
        """Return a copy in which cheap approximations replace the costly problems."""
        return self._with_problems(self.problems.with_approximations())

    def _with_problems(self, problems: Problems) -> Self:
        cells = object.__new__(type(self))
        vars(cells).update(vars(self), problems=problems)
        return cells

    def check_problems(self) -> None:
        """Raise InputError if a problem does not exist. Costly problems are not built."""
        approximate_cells = self.with_approximate_problems()
        dims = self.filter_dims(lambda axis: axis.affects_problem or axis.key in ("model", "loss"))
        for index in self.get_flat_indices({}, dims).flat:
            problem, values = approximate_cells.get_problem(index), self.get_parameters(index)
            values["preconditioner"].validate_problem(problem)
            for start in self.sweep.axes["init"]:
                # A costly embedding has d positive eigenvalues, even if its approximation has not.
                rank = problem.d if values["embedding"].is_costly else problem.levels.counts.sum()
                rank = min(rank, values.get("samples", math.inf))
                start.validate_problem(problem, rank if values["model"].is_vector else problem.d)

    def check_optimizers(self, updates: int) -> None:
        """Raise InputError if a user's coefficients are out of range within `updates` updates."""
        late = np.geomspace(1, updates + 1, _CHECKED_UPDATES)
        steps = np.floor(np.append(np.arange(_CHECKED_UPDATES), late))
        for optimizer, d in itertools.product(self.sweep.axes["optimizer"], self.sweep.axes["d"]):
            if optimizer.is_linear and not optimizer.is_smooth:
                optimizer.compute_coefficients(steps[steps < max(updates, 1)], 0.0, d)

    @property
    def step_size_coordinates(self) -> dict[str, Labelled]:
        """The coordinates that tasks compute before any trial, by their names in the store."""
        if self.reference is None or not self.reference_is_costly:
            return {}
        curves = {} if self.optimal_factors is None else {"optimal_factor": self.optimal_factors}
        return {"gamma_unit": self.reference} | curves

    def with_step_size_coordinates(self, coordinates: Mapping[str, Labelled]) -> Self:
        """Return a copy with these values of `step_size_coordinates`."""
        cells = self.with_reference(coordinates["gamma_unit"])
        cells.optimal_factors = coordinates.get("optimal_factor")
        return cells

    def with_reference(self, reference: Labelled) -> Self:
        """Return a copy with this reference γ."""
        # With `fresh_problems` each trial calls this, so only what depends on γ is resolved again.
        cells, axis = self._with_problems(self.problems), AXES[self.dims[-1]]
        assert axis.resolve
        cells._known_parameters = self._known_parameters | {str(self.reference_name): reference}
        vars(cells).pop("parameters", None)
        gamma = axis.resolve(self._arrays[axis.key], self.broadcast(reference))
        cells._arrays = self._add_updates_per_unit(self._arrays | {"gamma": gamma})
        return cells

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_arrays", "trial_references")}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self._arrays = self._broadcast_parameters()
        self.trial_references: dict[int, Any] = {}  # the cache of `resolve_for_trial`

    def _add_updates_per_unit(self, arrays: dict[str, Any]) -> dict[str, Any]:
        return arrays | {"per_unit": parameters.compute_updates_per_unit(self.sweep, arrays)}

    def _broadcast_parameters(self) -> dict[str, Any]:
        """Return each parameter in the grid's shape, with kinds as objects rather than labels."""
        variables = {str(name): value for name, value in self.parameters.variables.items()}
        for key, values in self.sweep.axes.items():
            if AXES[key].kinds:
                kinds = np.fromiter(values, object).reshape(variables[key].shape)
                variables[key] = xr.Variable(variables[key].dims, kinds)
        mask: Labelled = xr.Variable((), 0)
        for bit, name in enumerate(_PARAMETER_BITS):
            # Most parameters have their default, and xarray's arithmetic is slow.
            if (
                name in variables
                and (differs := _differs_from_default(name, variables[name])).values.any()
            ):
                mask = mask + differs * 2**bit
        variables["custom_mask"] = mask
        return self._add_updates_per_unit({k: self.broadcast(v) for k, v in variables.items()})

    def broadcast(self, variable: Labelled) -> Any:
        """Return a view of `variable` with the grid's shape."""
        return variable.to_base_variable().set_dims(self.sizes).values

    def get_flat_values(self, name: str, value: Callable[[Any], Any] | None = None) -> Any:
        """Return a parameter, or `value` of it, with shape `(cell_count,)`."""
        if value:
            return self.broadcast(parameters.map_axis(self.sweep, name, value)).ravel()
        return self._arrays[name].ravel()

    def count_updates(self) -> Ints:
        """Return each cell's update count, with shape `(cell_count,)`."""
        if self._has_batch_schedule:
            return np.array([cell.horizon for cell in self.build_cells(np.arange(self.count))])
        return to_last_update(self.get_flat_values("per_unit") * self.get_flat_values("horizon"))

    def get_parameters(self, index: int | np.integer) -> dict[str, Any]:
        """Return the parameters of the cell at flat `index`, by name."""
        return {name: array.item(index) for name, array in self._arrays.items()}

    def get_labels(self, index: int | np.integer) -> dict[str, Any]:
        """Return the coordinates of the cell at flat `index`, by dimension."""
        values = self.get_parameters(index)
        return {dim: parameters.get_label(values[dim]) for dim in self.dims}

    def filter_dims(self, predicate: Callable[[Axis], bool]) -> tuple[str, ...]:
        """Return the dimensions whose axes satisfy `predicate`."""
        return tuple(dim for dim in self.dims if predicate(AXES[dim]))

    def get_flat_indices(
        self, region: Mapping[str, slice], dims: Sequence[str] | None = None
    ) -> Ints:
        """Return the flat indices in `region`, in its shape.

        With `dims`, only the first cell is taken along every other dimension.
        """
        ranges = [
            np.arange(size if dims is None or dim in dims else 1)[region.get(dim, slice(None))]
            for dim, size in self.sizes.items()
        ]
        return np.ravel_multi_index(np.ix_(*ranges), self.shape)

    def group_by_draws(self, region: Mapping[str, slice]) -> Ints:
        """Return the flat indices in `region`, with a row for each group that shares draws."""
        indices = self.get_flat_indices(region)
        shared = self.filter_dims(lambda axis: axis.shares_draws)
        return indices.reshape(-1, math.prod(indices.shape[-len(shared) :]))

    def tabulate(self, predicate: Callable[[Axis], bool], value: Callable[[int], Any]) -> Labelled:
        """Return `value` of each flat index, along the axes that satisfy `predicate`."""
        dims = self.filter_dims(predicate)
        values = np.array(list(map(value, self.get_flat_indices({}, dims).ravel().tolist())))
        return xr.Variable(dims, values.reshape([self.sizes[dim] for dim in dims]))

    def get_problem(self, index: int | np.integer) -> Problem:
        """Return the problem of the cell at flat `index`."""
        values = self.get_parameters(index)
        names = "signal", "signal_scale", "sigma", "noise", "test_spectrum"
        labels = (values[name] for name in names)
        return self.problems.get_problem(ProblemKey.from_parameters(values), *labels)

    @functools.cached_property
    def observable_sizes(self) -> dict[str, dict[str, int]]:
        """The largest size on the grid of each dimension of each observable that is not basic.

        Raises:
            InputError: If an observable or the store would be too large.
        """
        observables = [x for x in self.sweep.observable_definitions.values() if not x.is_basic]
        indices = self.get_flat_indices({}, self.filter_dims(lambda axis: not axis.shares_draws))
        shapes = {
            (self.get_weight_shape(index), self.get_parameters(index)["model"].is_vector)
            for index in (indices.flat if observables else ())
        }
        sizes = {x.name: _get_padded_sizes(x, shapes) for x in observables}
        self.sweep.check_size(self._count_values(sizes))
        return sizes

    @property
    def cell_bytes(self) -> int:
        """The approximate size of one cell's results."""
        return self.sweep.estimate_cell_bytes(self._count_values(self.observable_sizes))

    def _count_values(self, sizes: Mapping[str, Mapping[str, int]]) -> int:
        return sum(math.prod(sizes.get(name, {}).values()) for name in self.sweep.observables)

    def pad_observables(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values`, with each observable and its predictions padded with NaN."""
        padded = dict(values)
        for name, sizes in self.observable_sizes.items():
            for key in values.keys() & {name, f"expected_{name}", f"predicted_{name}"}:
                shape = values[key].shape
                padded[key] = np.full((*shape[: len(shape) - len(sizes)], *sizes.values()), np.nan)
                padded[key][tuple(map(slice, shape))] = values[key]
        return padded

    def get_config(self, index: int | np.integer) -> TrialConfig:
        """Return the settings that the cell at flat `index` shares with those of the same draws."""
        values = vars(self.sweep) | self.get_parameters(index)
        values["is_pilot"] = False
        key = ProblemKey.from_parameters(values)
        values["draw_key"] = self.problems.get_draw_key(key, values["batch"])
        values["has_dense_covariance"] = self.problems.is_dense(key, values["basis"])
        values["init"] = values["init"].sort_rows(self.problems.sources.get(key.spectrum))
        values["weight_shape"] = self.get_weight_shape(index)
        return TrialConfig._make(values[name] for name in TrialConfig._fields)

    def get_weight_shape(self, index: int | np.integer) -> WeightShape:
        """Return the shape of the weights in the cell at flat `index`. Raises InputError."""
        values = self.get_parameters(index)
        key = ProblemKey.from_parameters(values)
        model: Model = values["model"]
        source = self.problems.sources.get(key.spectrum)
        column_count = values["signal"].count_columns(source)
        if key.is_classification and source:  # which adds an intercept
            column_count = source.class_count if model.has_classes else None
        try:
            if not isinstance(mixture := values["features"], Mixture):
                shape = model.get_weight_shape(key.d + key.is_classification, column_count)
            elif column_count in (None, mean_count := mixture.combinations.shape[1]):
                shape = model.get_mixture_shape(key.d, mean_count, mixture.classes)
            else:
                raise ValueError(f"the signal has {column_count} columns, for {mean_count} means")
        except ValueError as error:
            raise InputError(f"grid.model {model.label!r}: {error}") from None
        values["init"].validate_shape(shape.d, shape.width)
        return shape

    @staticmethod
    def get_method(values: Mapping[str, Any]) -> Method:
        """Return the method for a result of `get_parameters`."""
        return Method(*(values[name] for name in Method._fields))

    def build_cells(self, indices: Ints | list[int]) -> list[Cell]:
        """Return the cells at those flat indices. Their step sizes have to be known."""

        def get_column(name: str) -> Any:
            return self._arrays[name].flat[indices]

        assert not np.isnan(get_column("gamma")).any(), "the step sizes have not been resolved"
        per_unit = get_column("per_unit")
        methods = map(Method, *(get_column(name).tolist() for name in Method._fields), strict=True)
        columns = (
            (get_column("gamma") / get_column("d")).tolist(),
            get_column("sigma").tolist(),
            methods,
            get_column("schedule"),
            to_last_update(per_unit * get_column("horizon")).tolist(),
            to_last_update(per_unit[:, None] * self.times),
            map(_decode_parameters, get_column("custom_mask").tolist()),
        )
        cells = list(map(Cell, *columns, strict=True))
        if self._has_batch_schedule or self.optimal_factors is not None:
            return list(map(self._apply_schedules, cells, indices, strict=True))
        return cells

    def get_custom_parameters(self, index: int) -> frozenset[str]:
        """Return the parameters that are not at their default in the cell at flat `index`."""
        return _decode_parameters(self._arrays["custom_mask"].item(index))

    @property
    def _has_batch_schedule(self) -> bool:
        return any(kind.stretches for kind in self.sweep.axes["batch_schedule"])

    def _apply_schedules(self, cell: Cell, index: int) -> Cell:
        """Return `cell` with its batch schedule, and with its optimal schedule if that is known."""
        values = self.get_parameters(index)
        if values["batch_schedule"].stretches:
            length = values["per_unit"] * values["horizon"]
            clock = CLOCKS[self.sweep.time.clock]
            timeline = build_timeline(values["batch_schedule"], values["batch"], length, clock)
            cell = cell._replace(
                schedule=ClockedSchedule.model_construct(base=cell.schedule, timeline=timeline),
                horizon=int(to_last_update(timeline.to_update(length))),
                steps=to_last_update(timeline.to_update(values["per_unit"] * self.times)),
            )
        if isinstance(values["schedule"], Optimal) and self.optimal_factors is not None:
            position = dict(zip(self.dims, np.unravel_index(index, self.shape), strict=True))
            factors = self.optimal_factors.isel(position, missing_dims="ignore").values
            if not np.isnan(factors[0]):
                schedule = interpolate_schedule(cell.schedule, choose_knots(cell), factors)
                cell = cell._replace(schedule=schedule)
        return cell

    def group_by_problem(self, indices: Ints) -> Iterator[tuple[Any, Problem, list[Cell]]]:
        """Split cells that share draws by problem. Yield (rows in `indices`, problem, cells)."""
        # A training set's labels include the noise, so each σ has its own problem.
        sigmas = self._arrays["sigma"].flat[indices] * self.sweep.has_training_set
        for sigma in np.unique(sigmas):
            rows = np.flatnonzero(sigmas == sigma)
            yield rows, self.get_problem(indices[rows[0]]), self.build_cells(indices[rows])


def _get_padded_sizes(
    observable: Observable, shapes: set[tuple[WeightShape, bool]]
) -> dict[str, int]:
    first, *others = each = [observable.get_sizes(*shape) for shape in shapes]
    if any(sizes.keys() != first.keys() for sizes in others):
        raise InputError(
            f"observables: {observable.name!r} has another number of dimensions in some cells"
        )
    padded = {dim: max(sizes[dim] for sizes in each) for dim in first}
    if not all(0 < math.prod(sizes.values()) <= MAX_OBSERVABLE_VALUES for sizes in (padded, *each)):
        raise InputError(
            f"observables: {observable.name!r} has shapes up to {tuple(padded.values())}; "
            f"it needs from 1 to {MAX_OBSERVABLE_VALUES:,} values at each time"
        )
    return padded


def _differs_from_default(name: str, values: Labelled) -> Labelled:
    axis = AXES[name]
    plain = np.vectorize(lambda choice: choice.kind)(values.values) if axis.kinds else values.values
    return xr.Variable(values.dims, np.asarray(plain != axis.default))


@functools.cache
def _decode_parameters(mask: int) -> frozenset[str]:
    return frozenset(name for bit, name in enumerate(_PARAMETER_BITS) if mask >> bit & 1)
