"""Sources that take real samples: drawn ones, or the rows of a table. Their cost grows with B."""

from typing import NamedTuple

from sgdsweep.arrays import Floats, Ints, Singles, Words
from sgdsweep.jit import constant, helper, routine, unsigned
from sgdsweep.methods.compiled_losses import SLOPE, CompiledLoss, apply_loss
from sgdsweep.simd import (
    LANES,
    Pointer,
    fma,
    get_pointer,
    load,
    load_widened,
    prefetch,
    splat,
    store,
)
from sgdsweep.simulate.generators.distributions import (
    NORMALS,
    StudentSampler,
    draw_uniform,
    fill_normals,
    fill_signs,
    fill_student,
)
from sgdsweep.simulate.kernels.products import Product, compute_product, set_input
from sgdsweep.simulate.kernels.runs import (
    RunGroup,
    Span,
    compute_whitened_sums,
    get_run_indices,
    recompute_sums,
)

GAUSSIAN, RADEMACHER, STUDENT_T, RESAMPLE, LISTED = range(5)  # LISTED: a training set's rows
KINDS = {
    "gaussian": GAUSSIAN,
    "rademacher": RADEMACHER,
    "student_t": STUDENT_T,
    "resample": RESAMPLE,
}


class RowLoss(NamedTuple):
    """The loss of a training set's rows, if it is not the squared one."""

    loss: CompiledLoss
    fits: Floats  # r at v = 0, for each row
    labels: Floats
    buffer: Floats


@helper
def compute_slope(loss: RowLoss | None, row: int, dot: float, squared: float) -> float:
    """Return ℓ′ of the sample `row` with v·z = `dot`. `squared` is ℓ′ for the squared loss."""
    if loss is None:
        return squared
    loss.buffer[0] = dot + loss.fits[row]
    apply_loss(loss.loss, SLOPE, loss.buffer, loss.labels[row:], loss.buffer[1:], 1)
    return float(loss.buffer[1])


class SampleStream(NamedTuple):
    """The samples of one trial at a time, which are numbered from the start of a `block`."""

    kind: int
    batch: int
    block: int  # updates that share a round of NORMALS label noises; a call starts only at one
    rows: Floats | Singles  # a table, or a buffer for drawn samples
    residuals: Floats  # of each row of a table; empty where the label noise is drawn
    loss: RowLoss | None
    row_indices: Ints  # (trial, sample of this call), if the rows are LISTED
    scalars: Floats  # ε for NORMALS samples, then their uniforms
    # For samples that are drawn:
    drawn: Floats  # the last two, whitened; these are `rows`, unless the covariance is dense
    student: StudentSampler
    unwhitening: Product  # of NORMALS samples, into `rows`; empty unless the covariance is dense


@routine
def _draw_whitened(samples: SampleStream, stream: Words, z: Floats) -> None:
    if samples.kind == RADEMACHER:
        fill_signs(stream, z, z.size - NORMALS)
    else:
        fill_student(stream, z, z.size - NORMALS, samples.student)


@routine
def _start_round(samples: SampleStream, stream: Words) -> None:
    """Draw the label noises and uniforms of NORMALS samples and, if they are dense, the samples."""
    fill_normals(stream, samples.scalars, samples.scalars.size // 2)
    for i in range(NORMALS, 2 * NORMALS, LANES):
        store(samples.scalars, i, draw_uniform(stream))
    product, z = samples.unwhitening, samples.drawn[0]
    if product.matrix.first_rows.size:
        for row in range(len(product.inputs)):
            _draw_whitened(samples, stream, z)
            set_input(product, row, z, constant(0), z.size - NORMALS)
        compute_product(product, len(product.inputs))


@helper
def _get_listed_row(samples: SampleStream, trial: int, at: int) -> int:
    return int(
        samples.row_indices[unsigned(trial), unsigned(min(at, samples.row_indices.shape[1] - 1))]
    )


@helper
def _draw_next_row(
    samples: SampleStream, runs: RunGroup, trial: int, update: int, sample: int
) -> int:
    """Return a sample's index in `rows`. Call it once for each sample, in order."""
    if samples.kind == LISTED:
        return _get_listed_row(samples, trial, update * samples.batch + sample)
    at = _get_round_index(samples, update, sample)
    if at == 0:
        _start_round(samples, runs.streams[trial])
    if samples.kind == RESAMPLE:
        return int(samples.scalars[NORMALS + at] * len(samples.rows))
    if samples.unwhitening.matrix.first_rows.size:
        return at
    _draw_whitened(samples, runs.streams[trial], samples.drawn[at % 2])
    return at % 2


@helper
def _get_round_index(samples: SampleStream, update: int, sample: int) -> int:
    return (update % samples.block * samples.batch + sample) % NORMALS


@helper
def _get_label_noise(
    samples: SampleStream, row: int, update: int, sample: int
) -> tuple[float, float]:
    """Return the label noise as a residual, and as an ε that σ multiplies."""
    if samples.residuals.size:
        return samples.residuals[unsigned(row)], 0.0
    return 0.0, samples.scalars[_get_round_index(samples, update, sample)]


class OneSample(NamedTuple):
    """At B = 1 the gradient is a multiple of the sample."""

    samples: SampleStream
    current: Ints  # the rows of this update, of the next, and of one to prefetch


@helper
def set_one_sample_gradients(source: OneSample, runs: RunGroup, span: Span, k: int) -> None:
    samples, update, trial = source.samples, k - span.start, span.first
    row = source.current[1]
    # A step accumulates the sums for the next. They are recomputed wherever a call might start.
    if update % NORMALS == 0:
        row = _draw_next_row(samples, runs, trial, update, 0)
        recompute_sums(runs, trial, samples.rows[unsigned(row)])
    residual, epsilon = _get_label_noise(samples, row, update, 0)
    for index in get_run_indices(runs, trial):
        run = runs.recorder.runs[index]
        run.b = compute_slope(samples.loss, row, run.dot, run.dot - residual - run.sigma * epsilon)
    source.current[0] = row
    if (update + 1) % NORMALS and k + 1 < span.stop:
        source.current[1] = _draw_next_row(samples, runs, trial, update + 1, 0)
    if samples.kind == LISTED:  # the processor cannot predict the row, and loading it is slow
        source.current[2] = _get_listed_row(samples, trial, update + 2)


@helper
def get_one_sample_directions(
    source: OneSample, slot: int, position: int, update: int
) -> tuple[Pointer, ...]:
    rows, current = source.samples.rows, source.current
    return (
        get_pointer(rows[unsigned(current[0])]),
        get_pointer(rows[unsigned(current[1])]),
        get_pointer(rows[unsigned(current[2])]),
    )


class SummedSamples(NamedTuple):
    samples: SampleStream
    sums: Floats  # (cell, coordinate): the batch mean of slope × sample


@helper
def set_summed_gradients(source: SummedSamples, runs: RunGroup, span: Span, k: int) -> None:
    samples, update, trial = source.samples, k - span.start, span.first
    for sample in range(samples.batch):
        row = _draw_next_row(samples, runs, trial, update, sample)
        z, next_row = samples.rows[unsigned(row)], row
        if samples.kind == LISTED:
            next_row = _get_listed_row(samples, trial, update * samples.batch + sample + 1)
        residual, epsilon = _get_label_noise(samples, row, update, sample)
        for cell, index in enumerate(get_run_indices(runs, trial)):
            run, sums = runs.recorder.runs[index], source.sums[cell]
            run.norm, dot = compute_whitened_sums(runs, index, z)
            slope = compute_slope(samples.loss, row, dot, dot - residual - run.sigma * epsilon)
            error = slope / samples.batch
            for i in range(0, sums.size, LANES):
                prefetch(samples.rows[unsigned(next_row)], i)
                before = load(sums, i) if sample else splat(0.0)
                store(sums, i, fma(error, load_widened(z, i), before))
            run.b = 1.0


@helper
def get_summed_directions(
    source: SummedSamples, slot: int, position: int, update: int
) -> tuple[Pointer, ...]:
    z = get_pointer(source.sums[position])
    return z, z, z
