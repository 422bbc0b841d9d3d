"""All the problems of a sweep, each built when it is first needed."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from sgdsweep.errors import InputError
from sgdsweep.problem import builders
from sgdsweep.problem.ambient import AmbientSpace
from sgdsweep.problem.bases import Basis
from sgdsweep.problem.embeddings import Embedding, NoEmbedding, RandomFeatures, Truncated
from sgdsweep.problem.features import Resample
from sgdsweep.problem.noises import GaussianNoise, Noise
from sgdsweep.problem.problem import Problem
from sgdsweep.problem.shifts import NoShift, Shift, shift_problem
from sgdsweep.problem.signals import FlatSignal, Signal
from sgdsweep.problem.sources import load_source
from sgdsweep.problem.spectra import InputSpectrum
from sgdsweep.problem.training import build_training_problem, draw_training_set
from sgdsweep.spec.base import format_toml

_FLAT_SIGNAL, _GAUSSIAN_NOISE = FlatSignal(name="flat"), GaussianNoise()
_NO_SHIFT = NoShift()
_MAX_CHEAP_D = 10**5  # up to this dimension, a problem is built in milliseconds


class ProblemKey(NamedTuple):
    """What determines a problem's eigenvalues. The spectrum and the embedding are labels."""

    spectrum: str
    d: int
    embedding: str
    samples: int = 0  # the size of the training set; 0 for fresh samples
    is_classification: bool = False  # of the rows of a table, which adds an intercept

    @classmethod
    def from_parameters(cls, cell: Mapping[str, Any]) -> ProblemKey:
        """Return the key for the grid parameters of one `cell`."""
        is_classification = cell["signal"].sets_sigma and cell["model"].is_classifier(cell["loss"])
        spectrum, embedding = cell["spectrum"].label, cell["embedding"].label
        return cls(spectrum, cell["d"], embedding, cell.get("samples", 0), is_classification)


class ProblemSize(NamedTuple):
    """What the cost of an update depends on, as numbers or as arrays over cells."""

    levels: Any  # the number of distinct eigenvalues
    repeated: Any  # the number of those with a multiplicity above 1
    rank: Any
    samples: int = 0  # of a training set


class Problems:
    """Builds and caches the problems. It holds the input files' numbers, so workers need no disk.

    A costly problem is built by tasks of its own (`list_build_steps`, `run_build_step`), whose
    results reach other tasks through `with_built`.
    """

    def __init__(
        self, axes: Mapping[str, list[Any]], seed: int, *, training: bool, fresh: bool
    ) -> None:
        """`training` is whether the sweep has training sets, and `fresh` its `fresh_problems`."""
        self._spectra = {spectrum.label: spectrum for spectrum in axes["spectrum"]}
        self._embeddings: dict[str, Embedding] = {kind.label: kind for kind in axes["embedding"]}
        self._signals, self._seed = list(dict.fromkeys([_FLAT_SIGNAL, *axes["signal"]])), seed
        self._cache_size = 4 if axes["d"][-1] > _MAX_CHEAP_D or training else 64
        self._built: Mapping[ProblemKey, Any] = {}
        self._is_approximate = False
        # Plain dictionaries: a cache of a bound method is a reference cycle, which would keep each
        # trial's tables in memory until the garbage collector runs.
        self._cheap_cache: dict[tuple[ProblemKey, Signal], Problem] = {}
        self._costly_cache: dict[ProblemKey, Any] = {}
        self.has_costly_problems = training or any(kind.is_costly for kind in axes["embedding"])
        self._needs_basis = not all(optimizer.is_linear for optimizer in axes["optimizer"])
        resamples = any(isinstance(law, Resample) for law in axes["features"])
        keep_rows = training or self._needs_basis or resamples
        split_seed = seed if training else None
        self.sources = {
            label: load_source(spectrum, keep_rows=keep_rows, seed=split_seed, keep_table=fresh)
            for label, spectrum in self._spectra.items()
            if isinstance(spectrum, InputSpectrum)
        }
        has_class_model = all(model.has_classes for model in axes["model"])
        if any(signal.sets_sigma for signal in axes["signal"]) and not has_class_model:
            is_binary = any(loss.label_model.is_binary for loss in axes["loss"])
            for label, source in self.sources.items():
                if source.class_names or (is_binary and source.class_count > 2):
                    classes = f": {format_toml(source.class_names):.300}" * bool(source.class_names)
                    raise InputError(
                        f"the target of {label!r} has {source.class_count:,} classes; set model = "
                        f'"softmax", or list those that count as 1 in the key positive{classes}'
                    )

    def __getstate__(self) -> dict[str, Any]:
        """Leave the caches out of pickles and copies."""
        return vars(self) | {"_cheap_cache": {}, "_costly_cache": {}}

    def _copy_with(self, **attributes: Any) -> Self:
        problems = copy.copy(self)
        vars(problems).update(attributes)
        return problems

    def with_built(self, built: Mapping[ProblemKey, Any]) -> Self:
        """Return a copy that has the results of these build steps."""
        return self._copy_with(_built=built, _cheap_cache=self._cheap_cache)

    def with_seed(self, seed: int) -> Self:
        """Return a copy with the random features, training sets and splits of another `seed`."""
        sources = {
            label: source.resplit(seed) if source.resplit else source
            for label, source in self.sources.items()
        }
        return self._copy_with(_seed=seed, _built={}, sources=sources)

    def with_approximations(self) -> Self:
        """Return a copy with a cheap approximation in place of each costly problem."""
        return self._copy_with(_is_approximate=True) if self.has_costly_problems else self

    def get_problem(
        self,
        key: ProblemKey,
        signal: Signal,
        scale: float = 1.0,
        sigma: float = 0.0,
        noise: Noise = _GAUSSIAN_NOISE,
        shift: Shift = _NO_SHIFT,
    ) -> Problem:
        """Return the problem with `signal` times `scale`. Raises InputError if it does not exist.

        `sigma` and `noise` matter only to a training set, whose labels they are part of. `shift`
        is the test spectrum.
        """
        population_key, source = key._replace(samples=0), self.sources.get(key.spectrum)
        if source and source.rows and key.samples > (row_count := len(source.rows.features)):
            raise InputError(
                f"grid.samples = {key.samples:,} is more than the {row_count:,} rows of "
                f'{key.spectrum!r} that are not held out; lower it, or set samples = "all"'
            )
        if self._is_approximate or not self._embeddings[key.embedding].is_costly:
            population = self._get_cheap_problem(population_key, signal)
        else:
            population = self._get_built(population_key)[self._signals.index(signal)]
        population = population if scale == 1 else builders.scale_signal(population, scale)
        if not shift.is_identity:
            with _convert_errors(f"test_spectrum {shift.label!r}", key.d):
                population = shift_problem(population, shift, self._spectra[key.spectrum].levels)
        if self._is_approximate or not key.samples:
            return population
        return build_training_problem(population, self._get_built(key), sigma, noise)

    def get_reference_problem(self, key: ProblemKey) -> Problem:
        """Return the problem with a flat signal, so that limits on γ do not depend on the grid."""
        return self.get_problem(key, _FLAT_SIGNAL)

    def _get_cheap_problem(self, key: ProblemKey, signal: Signal) -> Problem:
        cache = self._cheap_cache
        if (problem := cache.get((key, signal))) is None:
            with _convert_errors(f"spectrum {key.spectrum!r}", key.d):
                problem = cache[key, signal] = self._build_cheap_problem(key, signal)
            for oldest in list(cache)[: -self._cache_size]:
                cache.pop(oldest, None)
        return problem

    def _get_built(self, step: ProblemKey) -> Any:
        if step in self._built:
            return self._built[step]
        if step not in self._costly_cache:  # without a cluster, as in `predict`
            self._costly_cache[step] = self.run_build_step(step)
        return self._costly_cache[step]

    def _build_cheap_problem(self, key: ProblemKey, signal: Signal) -> Problem:
        """A costly embedding is validated, and then approximated by a truncated one."""
        spectrum, source = self._spectra[key.spectrum], self.sources.get(key.spectrum)
        embedding = self._embeddings[key.embedding]
        if key.is_classification and source:
            return builders.build_classification_problem(spectrum, signal, key.d, source)
        if isinstance(embedding, NoEmbedding):
            return builders.build_problem(spectrum, signal, key.d, source)
        if not embedding.is_costly:
            return self._build_embedded(key, embedding, [signal])[0]
        size = embedding.get_ambient_size(key.d)
        (levels,) = AmbientSpace(spectrum, source, size, [signal]).build_levels()
        embedding.validate_spectrum(levels, key.d)
        truncated = Truncated(ambient=size if source else min(size, _MAX_CHEAP_D))
        smaller = key._replace(d=min(key.d, _MAX_CHEAP_D // 10))
        return replace(self._build_embedded(smaller, truncated, [signal])[0], d=key.d)

    def _build_embedded(
        self, key: ProblemKey, embedding: Embedding, signals: list[Signal]
    ) -> list[Problem]:
        spectrum, d, problems = self._spectra[key.spectrum], key.d, []
        source = self.sources.get(key.spectrum)
        space = AmbientSpace(spectrum, source, embedding.get_ambient_size(d), signals)
        for signal, modes in zip(
            signals, embedding.compute_modes(space, d, self._seed), strict=True
        ):
            sigma = space.build_problem(signal).data.fitted_sigma if signal.sets_sigma else None
            needed = modes if self._needs_basis else modes._replace(eigenvectors=None)  # d² values
            problems.append(builders.build_embedded_problem(spectrum, d, needed, sigma))
        return problems

    def list_build_steps(self, key: ProblemKey) -> list[ProblemKey]:
        """Return the costly steps that the problem needs, in order."""
        steps = [key._replace(samples=0)] if self._embeddings[key.embedding].is_costly else []
        return [*steps, key] if key.samples else steps

    def run_build_step(self, step: ProblemKey) -> Any:
        """Return a training set, or an embedding's problem for each signal."""
        if step.samples:
            population = self.get_reference_problem(step._replace(samples=0))
            draw_key = [self._seed, *self._get_spectrum_identity(step)]
            return draw_training_set(population, step.samples, draw_key)
        with _convert_errors(f"spectrum {step.spectrum!r}", step.d):
            return self._build_embedded(step, self._embeddings[step.embedding], self._signals)

    def estimate_build_cost(self, step: ProblemKey) -> tuple[float, float, float]:
        """Return the seconds, the peak bytes and the retained bytes of a build step."""
        if not step.samples:
            embedding = self._embeddings[step.embedding]
            return embedding.estimate_seconds(step.d), embedding.estimate_peak_bytes(step.d), 0.0
        entries, rank = step.samples * step.d, min(step.samples, step.d)
        seconds = entries * (3e-8 + 1.5e-9 * rank)  # the SVD, and Lanczos for the stability limit
        return seconds, 32.0 * entries, 12.0 * entries + 8.0 * step.d * rank

    def estimate_size(self, key: ProblemKey, shift: Shift = _NO_SHIFT) -> ProblemSize:
        """Return the size in milliseconds at any d, by extrapolating from a smaller spectrum."""
        spectrum, embedding = self._spectra[key.spectrum], self._embeddings[key.embedding]
        if key.samples:
            return ProblemSize(min(key.samples, key.d), 0.0, min(key.samples, key.d), key.samples)
        if embedding.is_costly or (not isinstance(embedding, NoEmbedding) and key.d > _MAX_CHEAP_D):
            levels = min(key.d, spectrum.levels or key.d)
            return ProblemSize(levels, 0.7 * levels * (levels < key.d), key.d)
        d = key.d if spectrum.is_compact and shift.is_compact else min(key.d, _MAX_CHEAP_D)
        problem = self.get_problem(key._replace(d=d), _FLAT_SIGNAL, shift=shift)
        counts, growth = problem.levels.counts, key.d / d
        levels = counts.size * (1 if spectrum.levels or counts.size < d / 2 else growth)
        return ProblemSize(levels, float(np.count_nonzero(counts > 1)), counts.sum() * growth)

    def is_dense(self, key: ProblemKey, basis: Basis) -> bool:
        """Return whether the covariance in `basis` is not diagonal, without building anything."""
        source, embedding = self.sources.get(key.spectrum), self._embeddings[key.embedding]
        has_columns = bool(source and source.vectors is not None and key.d == len(source.vectors))
        is_mixed = isinstance(embedding, RandomFeatures) or (
            has_columns and embedding.kind == "none"
        )
        return key.samples > 0 or basis.kind == "random" or (basis.kind == "native" and is_mixed)

    def _get_spectrum_identity(self, key: ProblemKey) -> list[Any]:
        source = self.sources.get(key.spectrum)
        return [self._spectra[key.spectrum].get_identity(), source and source.digest, key.d]

    def get_draw_key(self, key: ProblemKey, batch: int) -> list[Any]:
        """Return what a trial's draws depend on, besides the seed, the process and its index."""
        embedding = self._embeddings[key.embedding]
        draw_key = [*self._get_spectrum_identity(key), batch]
        if not isinstance(embedding, NoEmbedding):
            draw_key.append(embedding.get_identity())
        return [*draw_key, key.samples] if key.samples else draw_key


@contextlib.contextmanager
def _convert_errors(entry: str, d: int) -> Iterator[None]:
    """Turn a ValueError into an InputError that names the grid's `entry` and `d`."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"grid.{entry} at d = {d}: {error}") from None
