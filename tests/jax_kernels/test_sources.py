"""Each source's loss and gradient, against batches that NumPy draws and differentiates by hand."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from sgdsweep_jax import laws, sources
from sgdsweep_jax.models import Bilinear, Regression, Softmax
from sgdsweep_jax.problem import Parameters, Problem, Table

pytestmark = pytest.mark.long
DRAW_COUNT, SIGMA = 6000, 0.7


def create_problem(d, width, is_dense):
    generator = np.random.default_rng(1)
    eigenvectors = np.linalg.qr(generator.standard_normal((d, d)))[0] if is_dense else None
    teacher, weights = generator.standard_normal((2, d, width))
    return Problem(1 / np.arange(1, d + 1), teacher, eigenvectors), weights


def draw_literal_gradients(problem, model, weights, batch_size, law="gaussian"):
    generator, (d, width) = np.random.default_rng(2), weights.shape
    shape = DRAW_COUNT, batch_size, d
    samples = np.sqrt(problem.eigenvalues) * (
        generator.standard_normal(shape) if law == "gaussian" else generator.choice([-1, 1], shape)
    )
    if problem.eigenvectors is not None:
        samples = samples @ problem.eigenvectors.T
    fields, teacher_fields = samples @ weights, samples @ problem.teacher
    if isinstance(model, Softmax):
        labels = np.argmax(teacher_fields + generator.gumbel(size=fields.shape), axis=-1)
        is_label, logs = np.eye(width)[labels], special.log_softmax(fields, axis=-1)
        losses, slopes = -np.sum(is_label * logs, -1), np.exp(logs) - is_label
    elif isinstance(model, Bilinear):
        inputs = np.sqrt(model.output_eigenvalues) * generator.standard_normal(fields.shape)
        residuals = np.sum((fields - teacher_fields) * inputs, -1)
        residuals -= model.sigma * generator.standard_normal(residuals.shape)
        losses, slopes = residuals**2 / 2, residuals[..., None] * inputs
    else:
        slopes = fields - teacher_fields - model.sigma * generator.standard_normal(fields.shape)
        losses = np.sum(slopes**2, -1) / 2
    return losses.mean(1), samples.mT @ slopes / batch_size


def draw_gradients(source, problem, model, weights):
    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        draws = source.draw_block(np.array([[3, 4]], np.uint32), 0, DRAW_COUNT, problem, model)
        compute = jax.vmap(
            lambda x: source.compute_gradient(x, problem, model, Parameters(weights))
        )
        losses, gradients = jax.jit(compute)(jax.tree.map(lambda x: x[:, 0], draws))
        return np.asarray(losses), np.asarray(gradients.weights)


def assert_same_law(actual, expected):
    """Compare statistics of the loss, of the gradient, and of both jointly."""
    mean, generator = expected[1].mean(0), np.random.default_rng(3)
    directions = generator.standard_normal((3, *mean.shape))

    def compute_statistics(losses, gradients):
        squared_norms = np.sum(gradients**2, (1, 2))
        return [
            losses,
            squared_norms,
            squared_norms / losses,
            np.sum((gradients - mean) ** 2, (1, 2)),
            np.linalg.norm(gradients, 2, (1, 2)),
            np.sum(gradients * mean, (1, 2)) / losses,
            *np.einsum("nik,jik->jn", gradients, directions),
        ]

    pairs = zip(compute_statistics(*actual), compute_statistics(*expected), strict=True)
    assert min(stats.ks_2samp(*pair).pvalue for pair in pairs) > 1e-4


BILINEAR = Bilinear(SIGMA, np.array([1.0, 0.3, 0.1]))


@pytest.mark.parametrize(
    ("source", "model", "d", "width", "is_dense"),
    [
        (laws.VectorLaw(1), Regression(SIGMA), 3, 1, False),
        (laws.VectorLaw(7), Regression(SIGMA), 5, 1, True),
        (laws.WishartLaw(4), Regression(SIGMA, 3), 4, 3, True),
        (laws.WishartLaw(19), Regression(SIGMA, 16), 16, 16, False),
        (laws.NarrowWishartLaw(5), Regression(SIGMA, 3), 6, 3, True),
        (laws.FieldLaw(6, 9), Softmax(), 8, 3, True),
        (laws.FieldLaw(3, 4), BILINEAR, 5, 3, False),
        (sources.FreshSamples(2), Softmax(), 5, 3, False),
        (sources.FreshSamples(1), BILINEAR, 5, 3, True),
        (sources.FreshSamples(2, "rademacher"), Regression(SIGMA, 2), 3, 2, False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_source_has_law_of_literal_batch(source, model, d, width, is_dense):
    problem, weights = create_problem(d, width, is_dense)
    law = getattr(source, "law", "gaussian")
    expected = draw_literal_gradients(problem, model, weights, source.batch_size, law)
    assert_same_law(draw_gradients(source, problem, model, weights), expected)


@pytest.mark.parametrize(
    ("source", "model"),
    [(laws.FieldLaw(6, 9), Softmax()), (laws.NarrowWishartLaw(5), Regression(0.0, 3))],
    ids=["softmax", "regression"],
)
def test_law_holds_for_linearly_dependent_columns(source, model):
    problem, weights = create_problem(8, 3, False)
    problem.teacher[:, 1], weights[:, 1:] = 0, 0
    problem.teacher[:, 2] = weights[:, 0]
    expected = draw_literal_gradients(problem, model, weights, source.batch_size)
    assert_same_law(draw_gradients(source, problem, model, weights), expected)


def test_reshuffled_rows_take_each_row_once_in_each_pass():
    problem = Problem(np.ones(1), training_set=Table(np.zeros((10, 1)), np.zeros(10)))
    keys, source = np.array([[0, 1], [0, 2]], np.uint32), sources.ReshuffledRows(3)
    indices = np.concatenate([source.draw_block(keys, k, 5, problem, None) for k in (0, 5)])
    passes = indices.swapaxes(0, 1).reshape(6, 10)
    assert (np.sort(passes) == np.arange(10)).all()
    assert len(np.unique(passes, axis=0)) == 6


def test_softmax_risk_matches_monte_carlo_and_keeps_small_digits():
    problem, weights = create_problem(12, 5, False)
    generator = np.random.default_rng(4)
    samples = np.sqrt(problem.eigenvalues) * generator.standard_normal((400_000, 12))
    teacher_logs = special.log_softmax(samples @ problem.teacher, axis=1)
    logs, probabilities = special.log_softmax(samples @ weights, axis=1), np.exp(teacher_logs)
    # Near the teacher the divergence is half the variance of r − r* under the teacher's classes.
    errors = samples @ weights
    variances = np.sum(probabilities * errors**2, 1) - np.sum(probabilities * errors, 1) ** 2
    with jax.enable_x64():
        compute_risk = jax.jit(lambda w: Softmax().compute_risk(problem, Parameters(w)))
        far, near = map(float, map(compute_risk, (weights, problem.teacher + 1e-9 * weights)))
    assert far == pytest.approx(np.mean(np.sum(probabilities * (teacher_logs - logs), 1)), rel=0.01)
    assert near == pytest.approx(1e-18 * variances.mean() / 2, rel=0.01, abs=0)
