"""Advance many runs of a `Dynamics` in short compiled calls, and record them.

Runs are grouped into tiles of trials × cells, and each tile is one vectorised call. The draws of a
block of updates are made once for each tile of trials, and all cells read them.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from sgdsweep_jax.devices import find_gpu, get_single_threaded_cpu
from sgdsweep_jax.interfaces import Dynamics, UpdateInputs

# A run has diverged once its risk or a batch's loss exceeds this times R₀ + `Cell.noise_variance`.
DIVERGENCE_FACTOR = 1e12
MAX_UPDATE_COUNT = 2**31 - 2  # Optax counts updates in int32

_CALL_SECONDS = 0.1  # the target duration of one call, which cannot be interrupted
_MAX_BLOCK_LENGTH = 1024


class _DeviceLimits(NamedTuple):
    tile_bytes: int  # of the states of one tile
    trial_count: int  # of one tile
    cell_count: int  # of one tile
    block_bytes: int  # of the draws of one block
    state_bytes: int  # of all the tiles that share draws


# On a CPU a tile has one cell, and its shape depends on the problem alone. So a program is compiled
# once for any number of runs, and its rounding is the same whatever runs beside it.
_CPU_LIMITS = _DeviceLimits(2**18, 8, 1, 2**21, 2**28)
_GPU_LIMITS = _DeviceLimits(2**30, 1024, 64, 2**28, 2**32)


class Cell(NamedTuple):
    """One of the configurations that share their draws."""

    values: Any  # the `cell` argument of `Dynamics`; all cells have one pytree structure
    get_inputs: Callable[[NDArray[np.float64]], UpdateInputs]  # of an array of update indices
    record_steps: NDArray[np.int64]  # nondecreasing update counts; the run ends at the last one
    noise_variance: float = 0.0  # the scale of the loss at the teacher


class Trial(NamedTuple):
    """One repetition, which runs in every cell."""

    key: NDArray[np.uint32]  # (2,); it alone decides the draws
    values: Any  # the `trial` argument of `Dynamics`


class Stage(NamedTuple):
    """The dynamics from `first_update` until the next stage, such as one batch size of a ramp."""

    first_update: int
    dynamics: Dynamics


class Records(NamedTuple):
    """Observables are +inf from the time that a run diverges."""

    curves: dict[str, NDArray[np.float64]]  # (cell, trial, time, ...), for "risk" and the others
    passages: NDArray[np.float64]  # (cell, trial, target): the first k with risk ≤ target, or +inf


class _Carry(NamedTuple):
    state: Any
    peak_loss: Array  # the largest batch loss so far; NaN is kept
    passages: Array


def run_trials(
    stages: Sequence[Stage],
    cells: Sequence[Cell],
    trials: Sequence[Trial],
    targets: Sequence[float] = (),
    *,
    device: Any = None,
    raise_if_cancelled: Callable[[], None] = lambda: None,
) -> Records:
    """Run every trial in every cell.

    Args:
        stages: The dynamics in order, starting at update 0. They share one structure of state.
        cells: The configurations, each with the same number of `record_steps`.
        trials: The repetitions.
        targets: Risks whose first passage is recorded.
        device: A JAX device; by default a GPU if there is one, and otherwise one core.
        raise_if_cancelled: Called about every 0.1 s.
    """
    device = device or find_gpu() or get_single_threaded_cpu()
    limits = _CPU_LIMITS if device.platform == "cpu" else _GPU_LIMITS
    with use_device(device):
        stages = [Stage(first, jax.tree.map(jnp.asarray, dynamics)) for first, dynamics in stages]
        state = _initialize_run.eval_shape(stages[0].dynamics, trials[0].values, cells[0].values)
        run_bytes = _count_bytes(state)
        trial_count, cell_count = _get_tile_shape(limits, run_bytes, len(trials), len(cells))
        tile_count = max(1, limits.state_bytes // (run_bytes * trial_count * cell_count))
        rows = []
        for cell_group in _split(cells, tile_count * cell_count):
            row = []
            for trial_group in _split(trials, trial_count):
                padded_trials = _pad(trial_group, trial_count)
                tiles = [
                    _Tile(stages[0].dynamics, tile_cells, cell_count, padded_trials, targets)
                    for tile_cells in _split(cell_group, cell_count)
                ]
                keys = np.array([trial.key for trial in padded_trials])
                _run_tiles(stages, tiles, keys, limits.block_bytes, raise_if_cancelled)
                row.append(_concatenate([tile.get_records(len(trial_group)) for tile in tiles], 0))
            rows.append(_concatenate(row, 1))
        return _concatenate(rows, 0)


@contextlib.contextmanager
def use_device(device: Any) -> Iterator[None]:
    """Compute on `device` with 64-bit types, in this thread and within this context alone."""
    # On a GPU, float32 products would otherwise run as TF32, which is good to only 3e-4.
    with jax.enable_x64(), jax.default_device(device), jax.default_matmul_precision("highest"):
        yield


def count_cpu_tile_trials(run_bytes: int) -> int:
    """Return how many trials advance together on a CPU, if each has a state of `run_bytes`."""
    return _get_tile_shape(_CPU_LIMITS, run_bytes, 1, 1)[0]


def _get_tile_shape(
    limits: _DeviceLimits, run_bytes: int, trial_count: int, cell_count: int
) -> tuple[int, int]:
    run_limit = 2 ** max(0, int(math.log2(limits.tile_bytes / run_bytes)))
    if limits is _CPU_LIMITS:
        return min(limits.trial_count, run_limit), 1
    cell_count = min(limits.cell_count, run_limit, 1 << (cell_count - 1).bit_length())
    trial_count = 1 << (trial_count - 1).bit_length()
    return min(limits.trial_count, run_limit // cell_count, trial_count), cell_count


def _run_tiles(
    stages: Sequence[Stage],
    tiles: list["_Tile"],
    keys: NDArray[np.uint32],
    block_bytes: int,
    raise_if_cancelled: Callable[[], None],
) -> None:
    """Run `tiles`, which have the same trials, to their ends."""
    first_cell = jax.tree.map(jnp.asarray, tiles[0].cells[0].values)
    stops = [*(stage.first_update for stage in stages[1:]), MAX_UPDATE_COUNT]
    for (first_update, dynamics), stop in zip(stages, stops, strict=True):
        draws = jax.eval_shape(functools.partial(dynamics.draw_block, keys, 0, 1, first_cell))
        length = min(_MAX_BLOCK_LENGTH, max(1, block_bytes // max(1, _count_bytes(draws))))
        for start in range(first_update, stop, length):
            tiles = [tile for tile in tiles if not tile.is_finished]
            if not tiles:
                return
            draws = dynamics.draw_block(keys, start, length, first_cell)
            for tile in tiles:
                tile.run_block(
                    dynamics, draws, range(start, start + length), stop, raise_if_cancelled
                )


class _Tile:
    """The runs of one compiled call, and their records."""

    def __init__(
        self,
        dynamics: Dynamics,
        cells: Sequence[Cell],
        cell_count: int,
        trials: Sequence[Trial],
        targets: Sequence[float],
    ) -> None:
        self.cells = cells
        self._padded_cells = _pad(cells, cell_count)
        self._arguments = (
            _stack([trial.values for trial in trials]),
            _stack([cell.values for cell in self._padded_cells]),
        )
        self._targets = jnp.asarray(np.array(targets, float))
        self._carry = _initialize(dynamics, self._targets, *self._arguments, np.zeros(cell_count))
        self._record_steps = np.array([cell.record_steps for cell in cells])
        self._pending_steps = np.unique(self._record_steps)[::-1].tolist()
        self._call_length = 1
        self._is_diverged = np.zeros((len(cells), len(trials)), bool)
        observed = self._observe(dynamics)
        noise_variances = np.array([[cell.noise_variance] for cell in cells])
        initial_scale = np.abs(observed["risk"]) + noise_variances
        self._divergence_limit = DIVERGENCE_FACTOR * np.where(initial_scale > 0, initial_scale, 1)
        time_count = self._record_steps.shape[1]
        self._curves = {
            name: np.full((*values.shape[:2], time_count, *values.shape[2:]), np.inf)
            for name, values in observed.items()
        }
        if self._pending_steps[-1] == 0:
            self._record(dynamics)

    @property
    def is_finished(self) -> bool:
        return not self._pending_steps or bool(self._is_diverged.all())

    def run_block(
        self,
        dynamics: Dynamics,
        draws: Any,
        block: range,
        stop: int,
        raise_if_cancelled: Callable[[], None],
    ) -> None:
        """Make the updates of `block` that are below `stop`, and record the times among them."""
        inputs = self._tabulate_inputs(block)
        index, stop = block.start, min(stop, block.stop)
        while index < stop and not self.is_finished:
            raise_if_cancelled()
            end = min(stop, self._pending_steps[-1], index + self._call_length)
            start_time = time.perf_counter()
            bounds = index - block.start, end - block.start
            self._carry = _advance(
                dynamics, self._carry, draws, inputs, bounds, self._targets, *self._arguments
            )
            peak_loss = np.asarray(self._carry.peak_loss)[: len(self.cells)]
            self._is_diverged |= ~(peak_loss <= self._divergence_limit)
            rate = (end - index) / (time.perf_counter() - start_time)
            self._call_length, index = max(1, int(rate * _CALL_SECONDS)), end
            if index == self._pending_steps[-1]:
                self._record(dynamics)

    def get_records(self, trial_count: int) -> Records:
        """Return the records of the first `trial_count` trials."""
        passages = np.asarray(self._carry.passages)[: len(self.cells), :trial_count]
        return Records(
            {name: values[:, :trial_count] for name, values in self._curves.items()},
            np.where(passages <= self._record_steps[:, -1, None, None], passages, np.inf),
        )

    def _tabulate_inputs(self, block: range) -> Any:
        """Return the `UpdateInputs` of `block`, with arrays of shape `(update, cell)`."""
        indices = np.arange(block.start, block.stop, dtype=float)
        flattened = [jax.tree.flatten(cell.get_inputs(indices)) for cell in self._padded_cells]
        table = np.empty((len(flattened[0][0]), len(block), len(flattened)))
        for column, (leaves, _) in enumerate(flattened):
            for row, values in zip(table, leaves, strict=True):
                row[:, column] = values
        return jax.tree.unflatten(flattened[0][1], table)

    def _observe(self, dynamics: Dynamics) -> dict[str, NDArray[np.float64]]:
        observed = _observe(dynamics, self._carry.state, *self._arguments)
        return {name: np.asarray(array)[: len(self.cells)] for name, array in observed.items()}

    def _record(self, dynamics: Dynamics) -> None:
        observed = self._observe(dynamics)
        self._is_diverged |= ~(observed["risk"] <= self._divergence_limit)
        cells, times = np.nonzero(self._record_steps == self._pending_steps.pop())
        for name, values in observed.items():
            values = values[cells].astype(float)
            values[self._is_diverged[cells]] = np.inf
            self._curves[name][cells, :, times] = values


def _vectorize(function: Callable[..., Any], in_axes: str) -> Any:
    """Map a function of one run over a tile. Its results get the leading axes `(cell, trial)`.

    Each letter of `in_axes` says along what an argument varies: "t" for trials, "c" for cells, and
    "r" for runs, which is both.
    """
    for varying in "tr", "cr":
        function = jax.vmap(function, tuple(0 if axis in varying else None for axis in in_axes))
    return function


def _update_passages(passages: Array, risk: Array, targets: Array, update_count: Any) -> Array:
    return jnp.minimum(passages, jnp.where(risk <= targets, update_count, jnp.inf))


@jax.jit
def _initialize_run(dynamics: Dynamics, trial: Any, cell: Any) -> Any:
    return dynamics.initialize(trial, cell)


@jax.jit
def _initialize(
    dynamics: Dynamics, targets: Array, trials: Any, cells: Any, zeros: Array
) -> _Carry:
    """`zeros` has one entry for each cell, since `cells` may hold no array to map over."""

    def initialize(trial: Any, cell: Any, peak_loss: Array) -> _Carry:
        state, passages = dynamics.initialize(trial, cell), jnp.full(targets.shape, jnp.inf, float)
        if targets.size:
            passages = _update_passages(
                passages, dynamics.compute_risk(state, trial, cell), targets, 0
            )
        return _Carry(state, peak_loss, passages)

    return _vectorize(initialize, "tcc")(trials, cells, zeros)  # type: ignore[no-any-return]


@jax.jit
def _observe(dynamics: Dynamics, states: Any, trials: Any, cells: Any) -> dict[str, Array]:
    def observe(*run: Any) -> dict[str, Array]:
        return {"risk": dynamics.compute_risk(*run), **dynamics.observe(*run)}

    return _vectorize(observe, "rtc")(states, trials, cells)  # type: ignore[no-any-return]


@functools.partial(jax.jit, donate_argnums=1)
def _advance(
    dynamics: Dynamics,
    carry: _Carry,
    draws: Any,
    inputs: UpdateInputs,
    bounds: tuple[int, int],
    targets: Array,
    trials: Any,
    cells: Any,
) -> _Carry:
    """Make the updates of a block whose indices in it are in `range(*bounds)`."""

    def update(
        state: Any, peak_loss: Array, passages: Array, draws: Any, inputs: UpdateInputs, *run: Any
    ) -> _Carry:
        state, loss = dynamics.update(state, draws, inputs, *run)
        if targets.size:
            risk = dynamics.compute_risk(state, *run)
            passages = _update_passages(passages, risk, targets, inputs.update_index + 1)
        return _Carry(state, jnp.maximum(peak_loss, loss), passages)

    update_tile = _vectorize(update, "rrrtctc")

    def run_iteration(index: Array, carry: _Carry) -> _Carry:
        select = functools.partial(
            jax.lax.dynamic_index_in_dim, index=index, keepdims=False, allow_negative_indices=False
        )
        return update_tile(*carry, *jax.tree.map(select, (draws, inputs)), trials, cells)  # type: ignore[no-any-return]

    if not dynamics.period:
        return jax.lax.fori_loop(*bounds, run_iteration, carry)  # type: ignore[no-any-return]
    compress_tile = _vectorize(dynamics.compress, "rtc")
    block_start = inputs.update_index[0, 0].astype(int)

    def run_period(loop_state: tuple[Any, _Carry]) -> tuple[Any, _Carry]:
        start, carry = loop_state
        end = start + dynamics.period - (block_start + start) % dynamics.period
        carry = jax.lax.fori_loop(start, jnp.minimum(end, bounds[1]), run_iteration, carry)
        state = jax.lax.cond(
            end <= bounds[1], compress_tile, lambda state, *_: state, carry.state, trials, cells
        )
        return end, carry._replace(state=state)

    return jax.lax.while_loop(lambda loop: loop[0] < bounds[1], run_period, (bounds[0], carry))[1]


def _count_bytes(arrays: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def _split[T](items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _pad[T](items: Sequence[T], size: int) -> list[T]:
    return [*items, *[items[-1]] * (size - len(items))]


def _stack(pytrees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.asarray(np.stack(leaves)), *pytrees)


def _concatenate(records: Sequence[Records], axis: int) -> Records:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis), *records)  # type: ignore[no-any-return]
