"""The combinations of axes that have no meaning. Each is refused by name.

What only one engine or predictor cannot do is refused by that engine or predictor instead.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

from sgdsweep.grid.axes import AXES, MAX_BATCH, get_keys
from sgdsweep.methods.loss_probes import has_gradient_at_zero
from sgdsweep.methods.models import TwoLayer
from sgdsweep.methods.optimizers import MAX_MOMENTUM, HeavyBall
from sgdsweep.problem.embeddings import MAX_MATRIX_ENTRIES
from sgdsweep.problem.training import MAX_ALL_ENTRIES, MAX_ENTRIES
from sgdsweep.spec.time import Time

MAX_LISTED_D = 10**7
MAX_ROW_BATCH = 10**7
MAX_COPIED_VALUES = 2 * 10**8  # times × d, of a trial whose iterate is copied at each time
_SIGNAL_OBSERVABLES = ("distance", "overlap", "gradient_norm", "singular_values")  # they need w*


class SweepOutline(Protocol):
    """The attributes of a `Sweep` that validation reads."""

    axes: dict[str, list[Any]]
    time: Time
    tune: str
    targets: list[float]
    processes: list[str]
    observables: list[str]
    has_training_set: bool
    fresh_problems: bool


class CombinationChecker:
    """Finds the faults of `sweep`, whose user set the grid keys `written_keys`.

    Each attribute from `loss` on describes the first value of an axis that has some property, as
    in "loss 'huber'". It is empty if there is none, so it serves as a condition and in a message.
    """

    def __init__(self, sweep: SweepOutline, written_keys: Collection[str]) -> None:
        self.sweep, self.axes, self.written_keys = sweep, sweep.axes, written_keys
        self.d = sweep.axes["d"][-1]  # the largest
        pairs = itertools.product(sweep.axes["model"], sweep.axes["loss"])
        self.are_classifiers = [model.is_classifier(loss) for model, loss in pairs]
        self.loss = self.find("loss", lambda loss: not loss.is_squared)
        self.rule = self.find("optimizer", lambda optimizer: not optimizer.is_linear)
        self.levels = self.find("spectrum", lambda spectrum: spectrum.levels)
        self.fitted = self.find("signal", lambda signal: signal.sets_sigma)
        self.embedding, self.shift = self.find("embedding"), self.find("test_spectrum")
        self.features, self.mixture = self.find("features"), self.find("features", "mixture")
        self.table = self.find("spectrum", "dataset") * sweep.has_training_set

    def find(self, key: str, condition: str | Callable[[Any], Any] | None = None) -> str:
        """Describe the first value of the axis `key` that meets `condition`, or return "".

        `condition` is a kind or a predicate. By default it is any kind but the axis's default.
        """
        for value in self.axes[key]:
            is_kind = value.kind == condition if condition else value.kind != AXES[key].default
            if condition(value) if callable(condition) else is_kind:
                return f"{key} {value.label!r}"
        return ""

    def iter_errors(self) -> Iterator[str]:
        """Yield a message for each fault."""
        for spectrum, embedding in itertools.product(self.axes["spectrum"], self.axes["embedding"]):
            yield from self._check_embedding(spectrum, embedding)
        yield from self._check_spectra()
        has_training_set = self.sweep.has_training_set
        yield from self._check_training_set() if has_training_set else self._check_fresh_samples()
        yield from self._check_test_spectra()
        yield from self._check_optimizers()
        yield from self._check_step_sizes()
        yield from self._check_models()
        yield from self._check_table_labels() if self.fitted else self._check_drawn_labels()
        yield from self._check_objectives()

    def _check_embedding(self, spectrum: Any, embedding: Any) -> Iterator[str]:
        d, size = self.d, embedding.get_ambient_size(self.d)
        name, where = f"embedding {embedding.label!r}", f"spectrum {spectrum.label!r}"
        if embedding.kind == "none":
            is_listed = self.features or self.find("signal") or not spectrum.is_compact
            if d > MAX_LISTED_D and is_listed:
                yield (
                    f"d = {d:,} is too large for {where}; above {MAX_LISTED_D:,} use "
                    "isotropic, atoms or spiked, with a flat signal and Gaussian features"
                )
            return
        if self.find("signal", "random"):
            yield f'{name} needs a fixed signal, not "random"'
        if self.features:
            yield f"{name} needs Gaussian features, not {self.features}"
        for small_d in self.axes["d"]:
            if (small_size := embedding.get_ambient_size(small_d)) <= small_d:
                yield f"{name} has V = {small_size:,}, which is not above d = {small_d:,}"
        is_integrated = embedding.kind == "equivalent" and getattr(spectrum, "alpha", 0)
        if (size > MAX_LISTED_D and not is_integrated) or (
            d > MAX_LISTED_D and not spectrum.levels
        ):
            yield (
                f"d = {d:,} and V = {size:,} are too large for {name} on {where}; above "
                f'{MAX_LISTED_D:,} use "equivalent" on a power law with levels'
            )
        if embedding.kind == "random_features" and size * d > MAX_MATRIX_ENTRIES:
            limit = f"{MAX_MATRIX_ENTRIES:.0e}"
            yield f'{name} has V·d = {size * d:.2g}, over {limit}; lower d or use "equivalent"'

    def _check_spectra(self) -> Iterator[str]:
        find = self.find
        if self.features and self.levels:
            yield f"{self.features} cannot use the levels of {self.levels}"
        if find("features", "resample") and (
            other := find("spectrum", lambda s: s.kind != "dataset")
        ):
            yield f'features "resample" needs a dataset, which {other} is not'
        if find("signal", "file") and (other := find("spectrum", lambda s: s.kind != "file")):
            yield f'signal "file" needs a spectrum of kind "file", not {other}'
        multiple = find("spectrum", lambda each: isinstance(getattr(each, "target", None), list))
        if multiple and find("model", lambda model: model.takes_loss):
            yield (
                f'a list of targets, as in {multiple}, needs model = "multi_output"; for separate '
                "problems, give one dataset for each target and drop the other targets"
            )
        unlabelled = find("spectrum", lambda each: getattr(each, "target", None) is None)
        if self.fitted and unlabelled:
            yield f'signal "fitted" needs a dataset with a target, not {unlabelled}'

    def _check_fresh_samples(self) -> Iterator[str]:
        uses = {
            'clock = "pass"': self.sweep.time.clock == "pass",
            "the observable train_loss": "train_loss" in self.sweep.observables,
            "order": self.find("order"),
        }
        for key in "test", "test_path", "test_data":
            uses[key] = any(getattr(spectrum, key, None) for spectrum in self.axes["spectrum"])
        for use in (use for use, is_used in uses.items() if is_used):
            yield f"{use} needs a training set; give samples or sample_ratio"

    def _check_training_set(self) -> Iterator[str]:
        axes, ratios = self.axes, self.axes.get("sample_ratio")
        entries = [
            d * n * (d if ratios else 1) for d in axes["d"] for n in ratios or axes["samples"]
        ]
        total = sum(entries) * len(axes["spectrum"]) * len(axes["embedding"])
        if max(entries) > MAX_ENTRIES or total > MAX_ALL_ENTRIES:
            yield (
                f"a training set has n·d = {max(entries):.2g} and all have {total:.2g}, over the "
                f"limits of {MAX_ENTRIES:.0e} and {MAX_ALL_ENTRIES:.0e}; lower samples or d"
            )
        if self.sweep.time.count * self.d > MAX_COPIED_VALUES:
            yield f"with a training set, times × d is at most {MAX_COPIED_VALUES:.0e}; lower either"
        if self.sweep.targets:
            yield "targets cannot go with a training set, whose risk only recorded times give"
        if self.find("signal", "random"):
            yield 'a training set needs a fixed signal, not "random", as trials share its labels'
        if law := self.find(
            "features", lambda x: x.kind not in ("gaussian", "resample", "mixture")
        ):
            yield f"a training set is Gaussian or rows of a dataset, not {law}"
        if len(axes["features"]) > 1 and self.find("features", "resample"):
            yield "a dataset's training set is drawn from its rows; give one kind of features"
        binned_table = self.find("spectrum", lambda each: each.kind == "dataset" and each.levels)
        if table := binned_table or (self.embedding and self.table):
            yield f"training on the rows of {table} cannot have an embedding or levels"

    def _check_test_spectra(self) -> Iterator[str]:
        shift = self.shift
        if "source_risk" in self.sweep.observables and not shift:
            yield "without a test_spectrum, the observable source_risk is the risk; remove it"
        if shift and self.embedding:
            yield f"{shift} cannot go with {self.embedding}: it defines no approximation error"
        if shift and self.table:
            yield f"{shift} cannot go with samples of {self.table}, whose rows give the risk"
        if self.d > MAX_LISTED_D and (listed := self.find("test_spectrum", _is_listed)):
            yield f"{listed} allows d up to {MAX_LISTED_D:,}; use isotropic, atoms or spiked"

    def _check_optimizers(self) -> Iterator[str]:
        axes, gaps = self.axes, self.axes.get("momentum_gap")
        if gaps and not (gaps[-1] <= axes["d"][0] and 1 - gaps[0] / self.d <= MAX_MOMENTUM):
            yield "momentum_gap has to lie between d/10⁹ and d, for every d"
        other = self.find("optimizer", lambda optimizer: not isinstance(optimizer, HeavyBall))
        if other and (gaps or any(axes["momentum"])):
            yield (
                f"{other} sets its own momentum; remove the grid's, and give the others theirs, "
                'as in { kind = "sgd", momentum = 0.9 }'
            )
        if self.d > MAX_LISTED_D and (name := self.rule or "clip" * (axes["clip"][0] < math.inf)):
            yield f"{name} allows d up to {MAX_LISTED_D:,}"
        if self.rule and (equivalent := self.find("embedding", "equivalent")):
            yield f"{self.rule} needs coordinates, and there are none with {equivalent}"
        observer = self.find("optimizer", lambda optimizer: not optimizer.accepts_weight_decay)
        if observer and any(axes["weight_decay"]):
            yield f"{observer} observes a state, so it has to name and apply weight_decay itself"
        batch = max(axes.get("batch") or [self.d * axes["batch_fraction"][-1]])
        limit = MAX_ROW_BATCH if self.sweep.has_training_set else MAX_BATCH
        if ramp := self.find("batch_schedule", lambda each: max(each.compute_sizes(batch)) > limit):
            where = " on a training set" * self.sweep.has_training_set
            yield f"{ramp} exceeds the batch size {limit:,}{where}"

    def _check_step_sizes(self) -> Iterator[str]:
        sweep, is_tuned = self.sweep, "tuned_fraction" in self.axes
        if is_tuned and sweep.time.clock == "flow":
            yield "tuned_fraction cannot go with the flow clock, whose horizon depends on γ"
        if not is_tuned and sweep.tune != "final_risk":
            yield "tune has no effect without tuned_fraction; give the step size by that key"
        if sweep.tune == "steps" and not sweep.targets:
            yield 'tune = "steps" needs a target; add one'
        if sweep.fresh_problems and sweep.targets:
            yield "targets cannot go with fresh_problems, whose means settle at different times"
        if self.find("schedule", "optimal") and not (is_tuned and sweep.tune == "final_risk"):
            remedy = 'give tuned_fraction = 1, with tune = "final_risk"'
            yield f'schedule "optimal" finds the step size too; {remedy}'
        model = self.find("model", lambda model: not model.has_stability_limit)
        for key in self.axes.keys() & {"stability_fraction", "rule_fraction"}:
            if cause := self.rule or model or self.mixture or self.loss:
                yield f"with {cause} there is no stability limit for {key}; use tuned_fraction"
        heavy = self.find("features", lambda law: math.isnan(law.kappa))
        if heavy and "stability_fraction" in self.axes:
            yield (
                f"stability_fraction needs a stability limit, and {heavy} have none (no fourth "
                "moment); use gamma or df above 4"
            )

    def _check_models(self) -> Iterator[str]:
        matrix = self.find("model")
        if self.loss and (model := self.find("model", lambda model: not model.takes_loss)):
            yield f"{model} has its own loss, so it cannot go with {self.loss}"
        if matrix and self.embedding:
            yield f"{matrix} cannot go with {self.embedding}, which is for a weight vector"
        if self.levels and (name := self.rule or matrix):
            yield f"{name} needs coordinates, and there are none with the levels of {self.levels}"
        only_mixtures = all(law.kind == "mixture" for law in self.axes["features"])
        for network in (model for model in self.axes["model"] if isinstance(model, TwoLayer)):
            name, remedy = f"model {network.label!r}", 'set init = "random"'
            if self.find("init", "zero") and network.unit_norm:
                yield f"{name} cannot scale W = 0 to unit norm; {remedy}"
            if self.find("init", "zero") and not network.has_gradient_at_zero:
                yield f"under {name} nothing moves from W = 0; {remedy}"
            if "init" not in self.written_keys and network.width > 1:
                yield f"from the default W = 0, the units of {name} do not specialise; {remedy}"
            if only_mixtures and (network.teacher_width or network.teacher_decay):
                yield f"{self.mixture} have no teacher; remove teacher_width and teacher_decay"
        if self.fitted or self.table:
            if model := self.find("model", lambda model: not model.takes_table_labels):
                yield f"{model} draws its own labels, so it cannot be trained on a table"
            if mixture := self.mixture:
                yield f"{mixture} draw their own samples, so they cannot be a table's rows"

    def _check_table_labels(self) -> Iterator[str]:
        axes, model = self.axes, self.find("model", lambda model: not model.is_linear_regression)
        if len(axes["signal"]) > 1 or any(key in self.written_keys for key in get_keys("sigma")):
            yield 'signal "fitted" sets sigma itself; remove sigma and other signals'
        if name := self.find("noise") or "signal_scale" * (axes["signal_scale"] != [1]):
            yield f'signal "fitted" takes the labels of the table, so it cannot go with {name}'
        if (name := model or self.loss) and not self.sweep.has_training_set:
            yield f'on the labels of a table, {name} needs a training set; set samples = "all"'
        if loss := self.find("loss", _needs_uncentred_labels):
            yield f"a table's target is centred, which does not suit {loss}"
        for observable in self.sweep.observables:
            if model and observable in (*_SIGNAL_OBSERVABLES, "teacher_overlap"):
                yield f"a table has no teacher under {model}, so there is no {observable}"
            if self.loss and observable in _SIGNAL_OBSERVABLES:
                yield f"a table has no w* under {self.loss}, so there is no {observable}"
        spared = self.find("spectrum", lambda each: not each.intercept_decay)
        decays = any(axes["weight_decay"]) and any(self.are_classifiers)
        if spared and decays and self.rule and self.find("basis", "random"):
            yield (
                f'in basis "random" the intercept of {spared} is not a coordinate, so weight_decay '
                "cannot spare it; set intercept_decay = true, or use another basis"
            )

    def _check_drawn_labels(self) -> Iterator[str]:
        name = self.find("model", lambda model: not model.is_linear_regression) or self.loss
        if name and self.table:
            yield f'on the rows of a table, {name} needs its labels; set signal = "fitted"'
        law = self.find("features", lambda law: law.kind not in ("gaussian", "mixture"))
        if name and law:
            yield f"the risk under {name} is an integral over Gaussian features, not {law}"
        sigmas = self.axes.get("sigma", ())
        if self.find("noise") or any(sigma != AXES["sigma"].default for sigma in sigmas):
            if all(law.kind == "mixture" for law in self.axes["features"]):
                yield f"the labels of {self.mixture} are their classes; remove sigma and noise"
            if all(self.are_classifiers):
                yield f"{self.loss or name} draws its labels by chance; remove sigma and noise"
        for observable in self.sweep.observables:
            if self.mixture and observable in _SIGNAL_OBSERVABLES:
                yield f"{self.mixture} have no teacher, so there is no {observable}"

    def _check_objectives(self) -> Iterator[str]:
        observables, loss = self.sweep.observables, self.loss
        if (name := self.mixture or loss) and self.sweep.processes != ["sgd"]:
            yield f'with {name} there is no process but sgd; set processes = ["sgd"]'
        if loss and "gradient_norm" in observables:
            yield f"the observable gradient_norm is that of the squared loss, and not of {loss}"
        if "error_rate" in observables and not all(self.are_classifiers):
            yield 'the observable error_rate needs loss "logistic", or model "softmax"'
        if self.find("init", "zero") and (flat := self.find("loss", _is_flat_at_zero)):
            yield f'under {flat} nothing moves from w = 0; set init = "random"'
        is_listed = any(
            not spectrum.levels and (_is_listed(spectrum) or self.find("test_spectrum", _is_listed))
            for spectrum in self.axes["spectrum"]
        )
        is_copied = is_listed and (loss or "overlap" in observables)
        if is_copied and self.sweep.time.count * self.d > MAX_COPIED_VALUES:
            yield f"with a loss or overlap, times × d is at most {MAX_COPIED_VALUES:.0e}; lower one"


def _is_listed(spectrum: Any) -> bool:
    """Return whether each of the d eigenvalues of `spectrum` is computed and held in memory."""
    return not spectrum.is_compact


def _needs_uncentred_labels(loss: Any) -> bool:
    return not (loss.label_model.is_binary or loss.function.is_residual_loss)


def _is_flat_at_zero(loss: Any) -> bool:
    return not loss.is_squared and not has_gradient_at_zero(loss)
