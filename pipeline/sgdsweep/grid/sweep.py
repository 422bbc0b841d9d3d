"""Validate a spec, from TOML or from Python."""

import copy
import math
import re
import textwrap
import tomllib
from os import PathLike
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from sgdsweep.errors import InputError
from sgdsweep.grid.axes import AXES, find_dim
from sgdsweep.grid.combinations import CombinationChecker
from sgdsweep.grid.table import ScalarAxis, Spec, add_default_axes, get_given_axes
from sgdsweep.problem.features import Mixture
from sgdsweep.spec.base import Choice, round_significant, suggest_option
from sgdsweep.spec.processes import DEVICE_NAMES, OBSERVABLES, Observable
from sgdsweep.spec.time import PROBES, Time

MAX_CELLS = 10**6
MAX_CELL_BYTES = 2 * 10**9
MAX_STORE_BYTES = 10**12
# The value of each top-level key in a stored spec that lacks it.
TOP_LEVEL_DEFAULTS = {
    key: field.default for key, field in Spec.model_fields.items() if not field.is_required()
}


class Sweep:
    """A validated spec, which `run` and `predict` take.

    Args:
        **keys: The keys of a spec file, with a dict for each of its tables. `trials`, `grid` and
            `time` are required.

    Raises:
        InputError: If the spec is invalid. The message names the key and the remedy.

    Example:
        >>> grid = {"spectrum": "ramp", "d": [8, 16], "gamma": 0.5}
        >>> Sweep(trials=4, grid=grid, time={"stop": 2}).dims
        ('spectrum', 'd', 'batch', 'gamma')
    """

    def __init__(self, **keys: Any) -> None:
        self._load(keys, Path.cwd())

    def _load(self, keys: dict[str, Any], directory: Path) -> None:
        try:
            spec = Spec.model_validate(keys, context={"directory": directory})
            given_axes = get_given_axes(spec.grid)
        except ValidationError as error:
            # A misplaced key also causes a missing one, so missing keys are reported last.
            errors = sorted(error.errors(), key=lambda problem: problem["type"] == "missing")
            messages = [_format_validation_error(problem) for problem in errors]
            raise InputError("\n".join(messages[:5])) from None
        except ValueError as error:
            raise InputError(str(error)) from None
        self.trials: int = spec.trials
        self.seed: int = spec.seed
        self.processes: list[str] = list(spec.processes)
        self.fresh_problems: bool = spec.fresh_problems
        self.engine: str = spec.engine
        self.device = "auto"  # an option of a run, which no store keeps
        self.fit_window: list[float] = spec.fit_window
        self.tune: str = spec.tune
        self.targets: list[float] = spec.targets
        self.quantiles: list[float] = spec.quantiles
        self.time: Time = spec.time
        self.axes = add_default_axes(given_axes, self.time.end)  # the values of each, by key
        if "processes" not in spec.model_fields_set and not (
            all(loss.is_squared for loss in self.axes["loss"])
            and all(model.is_vector for model in self.axes["model"])
            and not any(isinstance(law, Mixture) for law in self.axes["features"])
        ):
            self.processes = ["sgd"]
        self.has_training_set = find_dim("samples", self.axes) is not None
        implied = ["risk", "train_loss"] if self.has_training_set else ["risk"]
        implied += ["source_risk"] * any(not s.is_identity for s in self.axes["test_spectrum"])
        self.observable_definitions = _resolve_observables([*implied, *spec.observables])
        self.observables = list(self.observable_definitions)
        listed = {key for key, values in self.axes.items() if not isinstance(values, ScalarAxis)}
        self.dims = tuple(key for key in self.axes if key in listed or AXES[key].always_dimension)
        for message in CombinationChecker(self, given_axes).iter_errors():
            raise InputError(f"grid: {message}")
        self._check_times()
        self.check_size(len(self.observables))

    def _check_times(self) -> None:
        if (horizon := self.axes["horizon"][-1]) > round_significant(self.time.end):
            raise InputError(
                f"grid.horizon = {horizon:g} is beyond time.stop = {self.time.end:g}; raise stop"
            )
        if self.fit_window and self.fit_window[0] >= self.time.end:
            raise InputError(f"fit_window starts after time.stop = {self.time.end:g}; lower it")

    def check_size(self, value_count: int) -> None:
        """Raise InputError if the store is too large, with `value_count` values at each time."""
        cell_bytes = self.estimate_cell_bytes(value_count)
        cells = math.prod(map(len, self.axes.values()))
        if cells > MAX_CELLS:
            raise InputError(f"grid: {cells:,} cells, over the limit of {MAX_CELLS:,}; split it")
        for subject, size, limit in (
            ("one cell", cell_bytes, MAX_CELL_BYTES),
            ("the store", cell_bytes * cells, MAX_STORE_BYTES),
        ):
            if size > limit:
                raise InputError(
                    f"{subject} would take {size / 1e9:,.1f} GB, over the limit of "
                    f"{limit / 1e9:,.0f} GB; lower trials or time.points, or record less"
                )

    @classmethod
    def from_toml(cls, path: str | PathLike[str]) -> Self:
        """Read a spec file.

        Args:
            path: A TOML file. Paths in it are relative to its directory.

        Returns:
            The validated sweep.

        Raises:
            InputError: If the file cannot be read, or the spec is invalid.

        Example:
            >>> spec = "trials = 4\\ngrid = {spectrum = 'ramp', d = 8, gamma = 1}\\ntime.stop = 2"
            >>> _ = Path("example.toml").write_text(spec)
            >>> Sweep.from_toml("example.toml").trials
            4
        """
        path = Path(path)
        sweep = cls.__new__(cls)
        try:
            sweep._load(tomllib.loads(path.read_text("utf-8-sig")), path.absolute().parent)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}; `sgdsweep init` writes a spec") from None
        except UnicodeDecodeError:
            raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path}: not valid TOML: {error}; correct that line") from None
        except InputError as error:
            raise InputError(textwrap.indent(str(error), f"{path}: ")) from None
        return sweep

    def __replace__(self, **attributes: Any) -> Self:
        """Support `copy.replace`. The copy is not validated again."""
        sweep = copy.copy(self)
        vars(sweep).update(attributes)
        return sweep

    def with_device(self, device: str) -> Sweep:
        """Return a copy whose JAX trials run on `device`. Raises InputError if it is unknown."""
        if device not in DEVICE_NAMES:
            raise InputError(
                f"device {device!r} is unknown; {suggest_option(device, DEVICE_NAMES)}"
            )
        return copy.replace(self, device=device)

    def without_trials(self) -> Sweep:
        """Return a copy with `trials = 0`, unless each trial has its own problem."""
        return copy.replace(self, trials=self.trials if self.fresh_problems else 0)

    def estimate_cell_bytes(self, value_count: int) -> int:
        """Return the size of one cell's results, with `value_count` values at each time."""
        curves = value_count * (self.trials + len(self.quantiles) + 7)
        at_targets = len(self.targets) * (self.trials + 2) * (1 + PROBES)
        return 8 * (
            len(self.processes) * (curves * self.time.count + at_targets) + 5 * self.time.count
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the spec with every default, range and list written out, as `Sweep` takes it."""
        grid = {}
        for key, axis in self.axes.items():
            values = [value.to_table() if isinstance(value, Choice) else value for value in axis]
            grid[key] = values if key in self.dims else values[0]
        top = {key: getattr(self, key) for key in Spec.model_fields if key not in ("grid", "time")}
        return top | {"grid": grid, "time": self.time.to_table()}

    def __repr__(self) -> str:
        return f"Sweep({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"


def _resolve_observables(entries: list[Any]) -> frozendict[str, Observable]:
    """Return the observables by name: the built-in ones in order, then the user's by name."""
    resolved = {name: observable for name, observable in OBSERVABLES.items() if name in entries}
    for entry in sorted((e for e in entries if isinstance(e, Observable)), key=lambda e: e.name):
        if entry.name in OBSERVABLES or resolved.setdefault(entry.name, entry) != entry:
            raise InputError(f"observables: the name {entry.name!r} is taken; rename the function")
    return frozendict(resolved)


def require_sweep(sweep: object) -> Sweep:
    """Return `sweep`. Raises InputError if it is not a Sweep."""
    if not isinstance(sweep, Sweep):
        raise InputError(f"expected a Sweep, not {sweep!r:.60}; use Sweep.from_toml for a file")
    return sweep


def _format_validation_error(error: Any) -> str:
    """Return one of pydantic's errors as a line that names the key and the remedy."""
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "missing":
        return f"{key} is missing; add it"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}" if key else str(error["ctx"]["error"])
    remedy = "it should be a table" if error["type"] == "model_type" else error["msg"]
    remedy = re.sub(r"[\d.]{11,}", lambda limit: f"{float(limit[0]):.12g}", remedy)
    return f"{key} = {error['input']!r:.60}: {remedy.replace('Input', 'it', 1)}"
