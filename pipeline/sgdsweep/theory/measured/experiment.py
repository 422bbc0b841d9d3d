"""Run an optimizer on pure noise: test what its direction depends on, and record its response."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.cancellation import raise_if_cancelled
from sgdsweep.methods.optimizers import Optimizer
from sgdsweep.methods.rules import CoordinateRule, UpdateRule
from sgdsweep.problem.draws import create_generator
from sgdsweep.theory.measured.drivers import DriverInputs, create_coordinate_driver
from sgdsweep.theory.measured.response import Response, fit_response
lazy from sgdsweep.theory.measured.jax_driver import create_array_driver

_ENTRY_UPDATES, MIN_UPDATES, _MAX_FIRST_UPDATES = 2**24, 256, 4096  # of the first attempt
_MAX_DOUBLINGS = 3
_MAX_RECORDED_VALUES = 2**22  # in the first attempt
_CHUNK_VALUES, _MIN_CHUNK, _MAX_CHUNK = 2**19, 8, 256
_SURROGATE_SIZE = 256
# From this multiple of min(d, K), a bilinear gradient's entries are drawn as independent normals.
_NORMAL_BATCH_FACTOR = 16
_TOLERANCE, _EXACT_TOLERANCE = 0.02, 1e-5  # of the direction, in root mean square
_PULSE, _PULSE_LENGTH, _RECOVERED_CHANGE = 16.0, 4, 0.05
_ETA, _OTHER_ETA = 2.0**-4, 2.0**4


@dataclass(frozen=True)
class NoiseExperiment:
    """An optimizer under the batch gradient of standard normal residuals that are pure noise.

    Attributes:
        optimizer: A rule outside the linear family.
        weight_decay: The grid's, which the rule may apply by itself.
        d: The value of the rule's argument `d`.
        batch: The batch size.
        factor_count: The normal factors in each term of an entry's gradient: 1 for a process that
            draws no samples, 2 for a vector, and 3 for the bilinear model.
        spectra: The eigenvalues of the rows and of the columns. For a separable rule it is None,
            and independent entries of curvature 1 are used instead.
    """

    optimizer: Optimizer
    weight_decay: float
    d: int
    batch: int
    factor_count: int
    spectra: tuple[tuple[float, ...], tuple[float, ...]] | None

    @cached_property
    def _deviations(self) -> Floats:
        """√(h/B) for each entry, in the shape of the weights."""
        if self.spectra is None:
            return np.full(_SURROGATE_SIZE, self.batch**-0.5)
        deviations: Floats = np.sqrt(np.outer(*self.spectra) / self.batch)
        return deviations if self.factor_count == 3 else deviations[:, 0]

    @property
    def _chunk_length(self) -> int:
        length = 2 ** int(math.log2(max(_CHUNK_VALUES // self._deviations.size, _MIN_CHUNK)))
        return int(min(length, _MAX_CHUNK))

    def _draw_noise(self, generator: np.random.RandomState) -> tuple[Floats, Floats]:
        """Return a chunk of gradients, scaled to variance 1, and of their batch losses."""
        count, batch, shape = self._chunk_length, self.batch, self._deviations.shape
        normal, squares = generator.standard_normal, generator.chisquare(batch, count) / batch
        is_large_batch = len(shape) == 2 and batch >= _NORMAL_BATCH_FACTOR * min(shape)
        if self.factor_count == 1 or is_large_batch:
            return normal((count, *shape)), squares / 2
        if len(shape) == 2:
            residuals = normal((count, batch, 1))
            outputs = normal((count, batch, shape[1])) * (residuals / math.sqrt(batch))
            return normal((count, shape[0], batch)) @ outputs, np.mean(residuals**2, (1, 2)) / 2
        if self.spectra:
            return normal((count, *shape)) * np.sqrt(squares)[:, None], squares / 2
        variances = generator.chisquare(batch, (count, *shape)) / batch
        if self.factor_count == 3:
            variances = _draw_mean_squared_products(generator, batch, (count, *shape))
        return normal((count, *shape)) * np.sqrt(variances), squares / 2

    def _iter_chunks(
        self,
        scale: float = 1.0,
        pulse: float = 1.0,
        weights: Floats | float = 0.0,
        eta: float = _ETA,
        first: int = 0,
        mean: float = 0.0,
    ) -> Iterator[tuple[Floats, Floats]]:
        """Yield the same noise on every call, and the directions for `scale` times that noise.

        The first `_PULSE_LENGTH` gradients are also multiplied by `pulse`. `first` is the first k,
        and `mean` is added to the noise of variance 1.
        """
        optimizer, deviations = self.optimizer, self._deviations
        eigenvalues = np.array(self.spectra[0] if self.spectra else ())
        weights = weights + np.zeros(deviations.shape)
        inputs = DriverInputs(weights, eta, self.weight_decay, first, self.d, eigenvalues)
        if isinstance(optimizer, CoordinateRule):
            drive = create_coordinate_driver(optimizer, inputs)
        else:
            drive = create_array_driver(optimizer, inputs)
        generator, scales = create_generator("response"), np.full(self._chunk_length, scale)
        scales[:_PULSE_LENGTH] *= pulse
        while True:
            raise_if_cancelled()
            noise, losses = self._draw_noise(generator)
            gradients = (noise + mean) * np.multiply.outer(scales, deviations)
            yield noise, drive(gradients, losses * scales**2)
            scales[:] = scale

    @cached_property
    def _directions(self) -> Floats:
        return next(self._iter_chunks())[1]

    def _is_close(self, directions: Floats, expected: Floats, tolerance: float) -> bool:
        return bool(np.linalg.norm(directions - expected) < tolerance * np.linalg.norm(expected))

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def ignores_scale(self, exponent: int) -> bool:
        """Return whether multiplying the gradients by −2^`exponent` only negates the direction."""
        directions = next(self._iter_chunks(scale=-(2.0**exponent)))[1]
        return self._is_close(-directions, self._directions, _TOLERANCE)

    @cached_property
    def total_weight_decay(self) -> float | None:
        """The μ in a direction of the form o(gradients) + μ·w; None if it has another form.

        The gradients have a mean, since a rule may adapt its step size only to such a signal.
        """
        weights = create_generator("weights").standard_normal(self._deviations.shape)
        at_zero = next(self._iter_chunks(mean=1.0))[1]
        directions = next(self._iter_chunks(weights=weights, eta=_OTHER_ETA, mean=1.0))[1]
        decay = float(np.mean((directions - at_zero) * weights) / np.mean(weights**2))
        is_decay = self._is_close(directions - decay * weights, at_zero, _EXACT_TOLERANCE)
        return round(decay, 10) if is_decay else None

    @cached_property
    def scale_memory(self) -> float | None:
        """The updates for which a few large gradients change the direction's size; None if long."""
        memory, length = 0.0, self._chunk_length
        pairs = zip(self._iter_chunks(pulse=_PULSE), self._iter_chunks(), strict=True)
        max_updates = 2 * count_first_updates(self._deviations.size)
        for pair in itertools.islice(pairs, max_updates // length):
            pulsed, plain = (np.sum(o.reshape(length, -1) ** 2, axis=1) for _, o in pair)
            changes = np.minimum(abs(pulsed / plain - 1), 1.0)
            memory += changes.sum()
            if changes[-1] < _RECOVERED_CHANGE:
                return float(memory)
        return None

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def ignores_update_index(self, horizon: int) -> bool:
        """Return whether the direction at `horizon` is that at the end of the measurement."""
        rule = self.optimizer
        reads_index = isinstance(rule, UpdateRule) and "k" in rule.signature.inputs
        first, last = count_first_updates(self._deviations.size), horizon - self._chunk_length
        if not reads_index or last <= first:
            return True
        early, late = (next(self._iter_chunks(first=k))[1] for k in (first, last))
        return self._is_close(late, early, _TOLERANCE)

    @functools.lru_cache(maxsize=16)  # noqa: B019
    def measure_response(
        self, row_bins: tuple[int, ...], column_bins: tuple[int, ...]
    ) -> Response | None:
        """Return the response in each bin, or None if it does not become stationary.

        The arguments give the bin index of each row and column with a positive eigenvalue. The
        result's bins are their pairs, in row-major order. A separable rule has a single bin.
        """
        size, width = self._deviations.size, self._deviations[0].size
        entries, bins = np.arange(size), np.zeros(size, np.int64)
        if self.spectra:
            entries = np.add.outer(width * np.arange(len(row_bins)), np.arange(len(column_bins)))
            bins = np.add.outer(np.multiply(row_bins, max(column_bins) + 1), column_bins)
        count = count_first_updates(size)
        sample = _sample_bins(bins.ravel(), _MAX_RECORDED_VALUES // count)
        entries, bins = entries.ravel()[sample], bins.ravel()[sample]
        chunks, recorded = self._iter_chunks(), list[Floats]()
        for _ in range(1 + _MAX_DOUBLINGS):
            for chunk in itertools.islice(chunks, count // self._chunk_length - len(recorded)):
                recorded.append(np.array([x.reshape(len(x), -1)[:, entries] for x in chunk], "f4"))
            noise, directions = np.concatenate(recorded, axis=1)
            if response := fit_response(noise, directions, bins):
                return response
            count *= 2
        return None


def count_first_updates(entry_count: int) -> int:
    """Return the length of a measurement on that many entries, unless the rule needs longer."""
    count = 2 ** round(math.log2(_ENTRY_UPDATES / entry_count))
    return int(np.clip(count, MIN_UPDATES, _MAX_FIRST_UPDATES))


def _draw_mean_squared_products(
    generator: np.random.RandomState, batch: int, shape: tuple[int, ...]
) -> Floats:
    """Return the mean of (uε)² over a batch. A large batch uses the χ² with the same variance."""
    if batch > 8:
        return generator.chisquare(batch / 4, shape) * (4 / batch)
    products: Floats = np.prod(generator.standard_normal((2, batch, *shape)), axis=0)
    return np.mean(products**2, axis=0)


def _sample_bins(bins: Ints, count: int) -> Ints:
    """Return about `count` indices in random order, with as equal a number in each bin as fits."""
    order = create_generator("entries").permutation(bins.size)
    by_bin = order[np.argsort(bins[order], kind="stable")]
    ranks = np.empty(bins.size, np.int64)
    ranks[by_bin] = np.arange(bins.size) - np.searchsorted(bins[by_bin], bins[by_bin])
    limit = np.partition(ranks, count)[count] if count < bins.size else bins.size
    return order[ranks[order] <= limit]
