"""The generator's laws, against SciPy's."""

import jax
import numpy as np
import pytest
from scipy import stats

from sgdsweep_jax import random

pytestmark = pytest.mark.long
MIN_P_VALUE = 1e-4


def draw_updates(function, update_count, key=(1, 2)):
    with jax.enable_x64():
        draw = jax.jit(jax.vmap(lambda k: function(random.create_stream(np.array(key), k))))
        return jax.tree.map(np.asarray, draw(np.arange(update_count)))


def test_normals_match_box_muller_in_double_precision():
    def draw(stream):
        words = [random.draw_words(part, (500,)) for part in stream.split(2)]
        return random.draw_normals(stream, (2, 500)), words

    normals, (radius_words, angle_words) = draw_updates(draw, 100)
    radii = np.sqrt(-2 * np.log((radius_words + 0.5) / 2**32))
    angles = 2 * np.pi * angle_words / 2**32
    expected = np.stack([radii * np.cos(angles), -radii * np.sin(angles)], axis=1)
    # A uniform near 1 is rounded by 6e-8, which changes a radius r by 6e-8/r.
    assert np.all(np.abs(normals - expected) < (5e-7 * radii + 1e-7 / radii)[:, None])


def test_normals_are_independent_across_indices_updates_streams_and_trials():
    def draw(stream):
        return [random.draw_normals(part, (999,)) for part in stream.split(2)]

    (normals, sibling), (other_trial, _) = (
        draw_updates(draw, 1000),
        draw_updates(draw, 1000, (1, 3)),
    )
    assert stats.kstest(normals.ravel(), "norm").pvalue > MIN_P_VALUE
    shifted = [np.roll(normals, lag, axis) for axis in (0, 1) for lag in (1, 2, 256, 500)]
    for other in sibling, other_trial, *shifted:
        for transform in np.positive, np.square:
            correlation = np.corrcoef(transform(normals).ravel(), transform(other).ravel())[0, 1]
            assert abs(correlation) < 4.5 / np.sqrt(normals.size)
    squared_norms = np.sum(normals.astype(float) ** 2, axis=1)
    assert stats.kstest(squared_norms, stats.chi2(999).cdf).pvalue > MIN_P_VALUE


def test_chi_squares_have_their_law_at_any_degrees():
    degrees = np.array([1, 2, 3, 17, 1e6, 1e12, 0, -3])
    values = draw_updates(lambda stream: random.draw_chi_squares(stream, degrees), 50_000)
    for column, count in zip(values.T[:-2], degrees[:-2], strict=True):
        assert stats.kstest(column, stats.chi2(count).cdf).pvalue > MIN_P_VALUE
    assert not values[:, -2:].any()


@pytest.mark.parametrize("degrees", [2.5, 30])
def test_student_t_has_its_law(degrees):
    values = draw_updates(lambda stream: random.draw_student_t(stream, (500,), degrees), 200)
    law = stats.t(degrees, scale=np.sqrt(1 - 2 / degrees))
    assert stats.kstest(values.ravel(), law.cdf).pvalue > MIN_P_VALUE
