"""Each statistical assertion here has a false-alarm rate below 1e-4."""

import numba
import numpy as np
import pytest
from scipy import stats

from helpers import simulate
from sgdsweep.simd import LANES, store
from sgdsweep.simulate.generators.distributions import (
    NORMALS,
    SAMPLER_VERSION,
    build_chi_square_table,
    create_streams,
    draw_bits,
    draw_normals,
    fill_chi_squares,
)


@numba.njit
def draw_raw_bits(stream, out):
    for i in range(0, out.size, LANES):
        store(out, i, draw_bits(stream))


@numba.njit
def draw_chi_squares(stream, out, count, table, spare):
    fill_chi_squares(stream, out, count, table, spare)


def draw_numpy_bits(stream, count):
    """What NumPy's SFC64 gives from each lane's state, as step × lane."""
    lanes = []
    for words in stream.reshape(4, LANES).T:
        generator = np.random.SFC64()
        generator.state = generator.state | {"state": {"state": words.copy()}}
        lanes.append(generator.random_raw(count))
    return np.array(lanes).T.copy()


@pytest.fixture(scope="module")
def draws():
    return draw_normals(create_streams("test", range(4)), 5_000_000)


def test_generator_matches_numpy_sfc64():
    stream, out = create_streams("test", range(1))[0], np.empty((1000, LANES), dtype=np.uint64)
    expected = draw_numpy_bits(stream, 1000)
    draw_raw_bits(stream, out)
    assert np.array_equal(out, expected)


def test_normals_are_box_muller_to_single_precision():
    states = create_streams("test", range(1))
    bits = draw_numpy_bits(states[0], 20_000).view(np.uint32).reshape(-1, 2, 16)
    uniform = ((bits[:, 0] >> 1).astype(np.float32) + np.float32(0.5)).astype(float) / 2**31
    radius = np.sqrt(-2 * np.log(uniform)) * np.where(bits[:, 0] & 1, -1, 1)
    angle = bits[:, 1].astype(np.int32) * (np.pi / 2**32)
    exact = np.stack([radius * np.sin(angle), radius * np.cos(angle)], axis=1)
    error = draw_normals(states, exact.size).reshape(exact.shape) - exact
    assert np.abs(error / np.maximum(np.abs(radius), 1e-3)[:, None]).max() < 4e-7


def test_normal_tail_ends_at_documented_bound():
    assert np.abs(draw_normals(np.zeros((1, 4 * LANES), np.uint64), 32)).max() == pytest.approx(
        6.66, abs=0.005
    )


def test_moments_and_tails(draws):
    x = draws.ravel()
    for power, mean, variance in (
        (x, 0, 1),
        (x * x, 1, 2),
        (x * x * x, 0, 15),
        ((x * x) ** 2, 3, 96),
    ):
        assert abs(power.mean() - mean) < 4 * np.sqrt(variance / x.size)
    for cut in 2, 3, 4, 4.5:
        expected = x.size * stats.norm.sf(cut)
        for count in np.sum(x > cut), np.sum(x < -cut):
            assert abs(count - expected) < 4 * np.sqrt(expected)
    assert stats.kstest(x[:1_000_000], "norm").pvalue > 1e-4


def test_independence(draws):
    x = draws[0, :1_000_000]
    # Lag 16 pairs the two normals of one Box–Muller step, and lag 32 is the same lane's next.
    others = [draws[0, lag : lag + x.size] for lag in (1, 2, 8, 16, 32)] + [draws[1, : x.size]]
    for y in others:
        for a, b in (x, y), (x * x, y * y):
            assert abs(np.corrcoef(a, b)[0, 1]) < 4 / np.sqrt(x.size)


@pytest.mark.parametrize("degrees", [2, 3, 7.5, 100, 1e9])
def test_chi_squares(degrees):
    count = 400_000
    out, table = np.empty(count + NORMALS), build_chi_square_table(np.full(count, degrees))
    draw_chi_squares(
        create_streams("test", range(1))[0], out, count, table, np.empty(NORMALS + LANES)
    )
    assert stats.kstest(out[:count], stats.chi2(degrees).cdf).pvalue > 1e-4


def test_draws_match_sampler_version_1():
    """A record, not an oracle: if these change, stored trials would no longer repeat."""
    cases = (
        {},
        {"spectrum": "isotropic", "batch": 3},
        {"features": "rademacher", "signal": "random"},
    )
    finals = [simulate(**keys)["risk"][0, -1] for keys in cases]
    assert (SAMPLER_VERSION, finals) == (
        1,
        pytest.approx([0.07789312, 0.0188156, 0.06251824], rel=1e-5),
    )
