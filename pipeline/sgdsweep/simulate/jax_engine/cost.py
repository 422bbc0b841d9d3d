"""The cost of the JAX engine's trials on one core, without the time to compile."""

import math
from collections.abc import Hashable

from sgdsweep.methods.array_rules import ListedOptax, Muon, WrappedOptax
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.cost import NANOSECOND, QR_SECONDS, Cost, Workload
from sgdsweep.methods.models import TwoLayer
from sgdsweep.problem.features import Mixture, Resample
from sgdsweep.simulate.jax_engine.problems import select_fresh_source, select_gram_layout
from sgdsweep_jax import laws, sources
from sgdsweep_jax.driver import count_cpu_tile_trials
from sgdsweep_jax.interfaces import GradientSource

# Nanoseconds, fitted to timings. A tile's update and a tile's record have a fixed part.
_TILE_UPDATE, _TILE_RECORD, _START = 2500, 250_000, 300_000
_DRAW, _LINEAR_ENTRY, _ADAPTIVE_ENTRY, _FIELD, _RECORD_ENTRY = 2.6, 2.5, 5.0, 15.0, 3.0
_SINGLE_PRODUCT, _DOUBLE_PRODUCT, _THIN_PRODUCT = 0.03, 0.08, 0.5  # for each multiplication
_EFFICIENT_SIDE = 32  # with a side of this length, a product takes twice as long for each entry
_QR_CALL, _QR_PRODUCT, _SVD_PRODUCT = 3000, 0.5, 3.0
_INTEGRATED_RISK, _NODE_FIELD, _NODE_COUNT = 100_000, 25, 4096
_GRAM_UPDATE, _GRAM_ENTRY, _START_ENTRY, _KERNEL_TERM = 150, 1.5, 40.0, 8.0
_WEIGHT_BYTES, _DRAW_BYTES, _DENSE_ENTRY_BYTES, _RUNTIME_BYTES = 100, 24, 32, 3e8
_TRACE_SECONDS = 0.6  # to trace a program and load it from the cache, which every process does


def estimate_trial_cost(workload: Workload) -> Cost:
    """Return the cost of one trial in each cell of `workload`."""
    config, cell, size, update_counts, shared_count = workload
    (d, width, teacher_width), optimizer = config.weight_shape, cell.method.optimizer
    layout = select_gram_layout(config, cell, size.levels == 1 and size.rank == d)
    row_count = layout.row_count if layout else d
    tile_size = count_cpu_tile_trials(8 * row_count * width)
    update = _TILE_UPDATE / tile_size + _estimate_optimizer_nanoseconds(workload)
    update = _GRAM_UPDATE if layout else update
    draw_count: float
    for start, stop, batch_size in cell.get_batch_segments(config.batch):
        if layout:
            draw_count = batch_size * row_count
            gradient = (
                _GRAM_ENTRY * draw_count * (width + teacher_width) / math.sqrt(min(batch_size, 64))
            )
            gradient += _GRAM_ENTRY * layout.row_count * width**2 / layout.period
        else:
            draw_count = count_draws(config, batch_size)
            gradient = _estimate_gradient_nanoseconds(config, batch_size)
        share = (stop - start) / max(cell.horizon, 1)
        update += share * (_DRAW * draw_count / shared_count + gradient)
    is_dense = config.has_dense_covariance and not optimizer.is_linear
    rotation = is_dense * _estimate_product_nanoseconds(d, d, width * tile_size) / tile_size
    if not config.has_training_set:
        update += 2 * rotation
    risk = rotation + _RECORD_ENTRY * row_count * width
    if config.has_training_set:  # whose size is at least its rank
        risk += _estimate_product_nanoseconds(size.rank, d, width) + _FIELD * size.rank * width
    elif isinstance(config.features, Mixture):
        risk += _NODE_FIELD * _NODE_COUNT * width * len(config.features.labels) / 2
    elif isinstance(config.model, TwoLayer) and config.loss.is_squared:
        term_count = (2 * width + teacher_width) ** 2 * (
            18 if config.model.activation == "tanh" else 1
        )
        risk += (_KERNEL_TERM + _DOUBLE_PRODUCT * row_count) * term_count
    elif config.model.has_classes or isinstance(config.model, TwoLayer):
        risk += _NODE_FIELD * _NODE_COUNT * width + _QR_PRODUCT * row_count * (2 * width) ** 2
    elif not config.loss.is_squared:
        risk += _INTEGRATED_RISK
    record = _TILE_RECORD / tile_size + risk * len(config.observables)
    update += risk * bool(config.targets)
    nanoseconds = update_counts * update + cell.steps.size * record + _START / shared_count
    max_batch = cell.get_max_batch(config.batch)
    draw_count = max_batch * row_count if layout else count_draws(config, max_batch)
    memory_bytes = tile_size * (_WEIGHT_BYTES * row_count * width + _DRAW_BYTES * draw_count)
    if layout:  # the start is drawn on all d rows
        nanoseconds += _START_ENTRY * d * (width + teacher_width) / shared_count
        memory_bytes += _DRAW_BYTES * d * (width + teacher_width)
    memory_bytes += _RUNTIME_BYTES + is_dense * _DENSE_ENTRY_BYTES * d**2
    program = layout or config.weight_shape, config.model, config.loss, config.process
    programs: dict[Hashable, float] = {
        (program, optimizer.kind, batch_size): _TRACE_SECONDS
        for _, _, batch_size in cell.get_batch_segments(config.batch)
    }
    factoring_seconds = QR_SECONDS * workload.dense_d**3
    return Cost(NANOSECOND * nanoseconds, memory_bytes, tile_size, factoring_seconds, programs)


def count_draws(config: TrialConfig, batch_size: int) -> float:
    """Return about how many numbers one update draws, or reads from the rows of a table."""
    d, width, _ = config.weight_shape
    match _select_source(config, batch_size):
        case laws.VectorLaw():
            return d
        case laws.WishartLaw():
            return d * (d + width)
        case laws.NarrowWishartLaw():
            return (d + 2 * width) * width
        case laws.FieldLaw(field_count=field_count):
            return (batch_size + d) * field_count
    return batch_size * (d + width)


def _select_source(config: TrialConfig, batch_size: int) -> GradientSource:
    has_rows = config.has_training_set or isinstance(config.features, Resample)
    if has_rows and config.process == "sgd":
        return sources.TrainingRows(batch_size)
    return select_fresh_source(config, batch_size)


def _estimate_gradient_nanoseconds(config: TrialConfig, batch_size: int) -> float:
    d, width, teacher_width = config.weight_shape
    source = _select_source(config, batch_size)
    match source:
        case laws.VectorLaw():
            return 0.0
        case laws.WishartLaw():
            return 2 * _estimate_product_nanoseconds(d, d, width, _SINGLE_PRODUCT)
        case laws.NarrowWishartLaw():
            return _QR_CALL + (_QR_PRODUCT + 3 * _DOUBLE_PRODUCT) * (d + width) * width**2
        case laws.FieldLaw(field_count=count):
            products = (_QR_PRODUCT + 2 * _DOUBLE_PRODUCT) * (batch_size + d) * count**2
            return 2 * _QR_CALL + products + _FIELD * batch_size * count
    is_single = isinstance(source, sources.FreshSamples) and not config.model.has_classes
    rate = _SINGLE_PRODUCT if is_single else _DOUBLE_PRODUCT
    products = 2 * _estimate_product_nanoseconds(batch_size, d, width, rate)
    return products + _FIELD * batch_size * (width + teacher_width) * config.model.has_classes


def _estimate_optimizer_nanoseconds(workload: Workload) -> float:
    (d, width, _), optimizer = workload.config.weight_shape, workload.cell.method.optimizer
    nanoseconds = (_LINEAR_ENTRY if optimizer.is_linear else _ADAPTIVE_ENTRY) * d * width
    short, long = sorted((d, width))
    match optimizer:
        case Muon(exact=True):
            return nanoseconds + _SVD_PRODUCT * long * short**2
        case Muon(ns_steps=step_count):
            rate = _SINGLE_PRODUCT
        case ListedOptax(function="contrib.muon") | WrappedOptax(kind="muon"):
            step_count, rate = 5, _DOUBLE_PRODUCT
        case _:
            return nanoseconds
    products = _estimate_product_nanoseconds(2 * long + short, short, short, rate)
    return 2 * nanoseconds + step_count * products


def _estimate_product_nanoseconds(
    row_count: float, inner_count: float, column_count: float, rate: float = _DOUBLE_PRODUCT
) -> float:
    """A product with a short side is limited by memory and overhead."""
    short = min(row_count, inner_count, column_count)
    return (
        row_count
        * inner_count
        * column_count
        * min(rate * (1 + _EFFICIENT_SIDE / short), _THIN_PRODUCT)
    )
