"""Select and set up the source of gradients for the general kernel."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from sgdsweep.arrays import Floats, Ints, Singles
from sgdsweep.methods.compiled_losses import compile_loss
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.orders import Order
from sgdsweep.problem.draws import create_generator
from sgdsweep.problem.features import StudentT
from sgdsweep.problem.frames import Frame
from sgdsweep.problem.problem import Problem
from sgdsweep.simd import allocate_aligned, allocate_aligned_float32, pad_to_lanes
from sgdsweep.simulate.driver import RunBatch
from sgdsweep.simulate.generators.distributions import NORMALS, create_student_sampler
from sgdsweep.simulate.kernels.products import Panels, create_product, pack_panels
from sgdsweep.simulate.kernels.row_pairs import INDEX_PADDING, PairSource
from sgdsweep.simulate.kernels.runs import RunGroup
from sgdsweep.simulate.packing import LanePacking
from sgdsweep.simulate.sources import exact, gaussian, sampled
from sgdsweep.spec.processes import PROCESSES

_RUNS_PER_PRODUCT = 16  # enough to hide the time of loading the matrix
_PRODUCT_SPEED = 16  # entries of a product that take as long as one coordinate's update
_MAX_CACHED_ENTRIES = 2**21  # of a float64 table that fits an L3 cache
_NO_PANELS, _NO_ROWS = pack_panels(np.zeros((0, 0))), np.zeros((0, 0), np.int64)
_tables: weakref.WeakKeyDictionary[object, Singles] = weakref.WeakKeyDictionary()
_scaled_tables = weakref.WeakKeyDictionary[object, Floats]()


class KernelSource(NamedTuple):
    """A source of gradients for one batch size."""

    get_arguments: Callable[[int], Any]  # the kernel's `source`, for a call of that many updates
    direction: Any  # the Numba type of its z
    terms: str  # which of the terms a, b and c its gradient has
    group_size: int  # the number of trials that advance together
    block: int  # a call starts only at a multiple of this number of updates
    work: int  # of one update, in coordinates


class RowSequences:
    """The endless sequence of row indices of each trial."""

    def __init__(self, order: Order, key: Any, trials: range, row_count: int) -> None:
        generators = (create_generator([key, trial]) for trial in trials)
        self._blocks = [order.iter_row_blocks(generator, row_count) for generator in generators]
        self._remainders = [np.empty(0, np.int64)] * len(trials)

    def take_rows(self, count: int, padding: int = 0) -> Ints:
        """Return the next `count` indices of each sequence and `padding` zeros, as rows."""
        indices = np.zeros((len(self._blocks), count + padding), np.int64)
        for trial, blocks in enumerate(self._blocks):
            part, unfilled = self._remainders[trial], indices[trial, :count]
            while part.size < unfilled.size:
                unfilled[: part.size] = part
                part, unfilled = next(blocks), unfilled[part.size :]
            unfilled[:], self._remainders[trial] = part[: unfilled.size], part[unfilled.size :]
        return indices


def pack_whitening(frame: Frame) -> Panels:
    return pack_panels(frame.triangular_factor.T)


def _pack_unwhitening(frame: Frame) -> Panels:
    return pack_panels(frame.triangular_factor)


def _pack_eigenbasis_unwhitening(frame: Frame) -> Panels:
    return pack_panels(frame.factor)


class SourceFactory:
    """Creates the sources of one group of runs. It keeps each trial's position in its rows."""

    def __init__(
        self,
        problem: Problem,
        config: TrialConfig,
        packing: LanePacking,
        frame: Frame | None,
        runs: RunBatch,
        group: RunGroup,
    ) -> None:
        self._problem, self._config, self._packing, self._frame = problem, config, packing, frame
        self._slopes, self._cell_count, self._width = runs.slopes, len(runs.cells), group.roots.size
        self._roots, targets = group.roots, group.roots * group.origins
        if frame and config.draws_slopes and not problem.data.is_training_set:
            targets = np.array([frame.triangular_factor @ w[: problem.d] for w in group.origins])
        self._targets = targets = pad_to_lanes(targets)
        self._weights = targets if frame else pad_to_lanes(targets * group.roots)
        runs.recorder.runs["signal_norm"] = np.repeat(np.sum(targets**2, axis=1), len(runs.cells))
        self._sequences, rows = None, problem.data.rows
        if rows is not None and problem.data.is_training_set and config.takes_samples:
            key = config.stream_key
            self._sequences = RowSequences(config.order, key, runs.trials, len(rows))

    def create_source(self, batch: int) -> KernelSource:
        config = self._config
        # One dense Gaussian sample takes a single product, which all cells share.
        is_one_sample = self._frame and batch == 1 and PROCESSES[config.process].draws_samples
        if config.takes_samples or (is_one_sample and not config.draws_slopes):
            return self._create_sampled_source(batch)
        return self._create_exact_source(batch)

    def create_pair_source(self, update_count: int) -> PairSource:
        """Return the training rows of the next `update_count` updates, for `row_pairs`."""
        data, owner = self._problem.data, self._problem.covariance_owner
        assert self._sequences and data.rows is not None and data.residuals is not None
        indices = self._sequences.take_rows(update_count, INDEX_PADDING)
        dots = np.zeros((self._cell_count, 3))
        if self._cell_count == 1 and data.rows.size > _MAX_CACHED_ENTRIES:
            # Memory limits the speed, so float32 rows are scaled as they load, to the same bits.
            return PairSource(self._get_table(), self._roots, data.residuals, indices, dots)
        if owner not in _scaled_tables:
            # The rounding is that of `_get_table`, so that both kernels train on the same rows.
            rows = pad_to_lanes(data.rows.astype(np.float32))
            _scaled_tables[owner] = np.multiply(rows, self._roots, out=rows)
        return PairSource(_scaled_tables[owner], None, data.residuals, indices, dots)

    @functools.cached_property
    def row_loss(self) -> sampled.RowLoss | None:
        """The loss of a training set's rows, or None for the squared loss."""
        if self._config.loss.is_squared:
            return None
        fits, labels = self._config.compute_row_labels(self._problem)
        return sampled.RowLoss(compile_loss(self._config.loss), fits, labels, np.empty(2))

    def _create_exact_source(self, batch: int) -> KernelSource:
        frame, width = self._frame, self._width
        slots = math.ceil(_RUNS_PER_PRODUCT / self._cell_count) if frame else 0
        sampler = gaussian.make_sampler(self._packing, self._config.process, batch, 1, slots)
        slopes, work = self._slopes.create_sampler(batch, len(sampler.xi))
        law = sampler, slopes, self._targets, self._weights
        source: Any = exact.DiagonalLaw(*law)
        terms, work = "abc" if slopes else "ab", work + width
        if frame:
            whitening = frame.get_derived(pack_whitening)
            product = create_product(whitening, slots * self._cell_count, width)
            source = exact.DenseLaw(*law, product, frame.get_derived(_pack_unwhitening))
            terms, work = "b", work + width * width // _PRODUCT_SPEED
        group_size = len(sampler.xi)
        return KernelSource(
            lambda _: source, numba.float32, terms, group_size, gaussian.BLOCK, work
        )

    def _create_sampled_source(self, batch: int) -> KernelSource:
        stream, sequences = self._create_sample_stream(batch), self._sequences
        sums = allocate_aligned(self._cell_count, self._width)

        def get_arguments(update_count: int) -> Any:
            indices = sequences.take_rows(update_count * batch) if sequences else _NO_ROWS
            samples = stream._replace(row_indices=indices)
            if batch == 1:
                return sampled.OneSample(samples, np.zeros(3, np.int64))
            return sampled.SummedSamples(samples, sums)

        work = self._width * (1 + len(stream.unwhitening.matrix.values) // self._width)
        direction = numba.from_dtype(stream.rows.dtype) if batch == 1 else numba.float64
        return KernelSource(get_arguments, direction, "b", 1, stream.block, work * batch)

    def _create_sample_stream(self, batch: int) -> sampled.SampleStream:
        config, frame, rank = self._config, self._frame, self._packing.values.size
        kind = sampled.LISTED if self._sequences else sampled.KINDS[config.features.kind]
        rows = drawn = allocate_aligned(2, rank + NORMALS)
        unwhitening, residuals = create_product(_NO_PANELS, NORMALS, 0), None
        if kind in (sampled.LISTED, sampled.RESAMPLE):
            rows, residuals = self._get_table(), self._problem.data.residuals
        elif frame:
            pack = _pack_unwhitening if kind == sampled.GAUSSIAN else _pack_eigenbasis_unwhitening
            unwhitening = create_product(frame.get_derived(pack), NORMALS, self._width)
            rows = unwhitening.outputs
        degrees = config.features.df if isinstance(config.features, StudentT) else math.inf
        return sampled.SampleStream(
            kind=kind,
            batch=batch,
            block=max(1, NORMALS // batch),
            rows=rows,
            residuals=np.zeros(0) if residuals is None else residuals,
            loss=self.row_loss,
            row_indices=_NO_ROWS,
            scalars=allocate_aligned(2 * NORMALS),
            drawn=drawn,
            student=create_student_sampler(degrees, rank),
            unwhitening=unwhitening,
        )

    def _get_table(self) -> Floats | Singles:
        """Return the padded rows. A training set is float32, as loading a row is slow."""
        data, frame = self._problem.data, self._frame
        assert data.rows is not None
        owner = frame or self._problem.covariance_owner
        if owner not in _tables:
            rows = data.rows @ frame.factor if frame else data.rows
            allocate = allocate_aligned_float32 if data.is_training_set else allocate_aligned
            table = allocate(len(rows), self._width)
            table[:, : rows.shape[1]] = rows
            _tables[owner] = table
        return _tables[owner]
