import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from sgdsweep.jit import kernel
from sgdsweep.simd import LANES, load, store
from sgdsweep.simd_math import compute_exp_and_expm1, log_abs


@kernel
def _apply(x, out):
    for i in range(0, x.size, LANES):
        exp, expm1 = compute_exp_and_expm1(load(x, i))
        store(out[0], i, log_abs(load(x, i)))
        store(out[1], i, exp)
        store(out[2], i, expm1)


def compute_actual_and_expected(x):
    out = np.empty((3, x.size))
    _apply(x, out)
    with np.errstate(all="ignore"):
        return out, [np.log(abs(x)), np.exp(x), np.expm1(x)]


def test_results_are_within_few_ulps():
    rng = np.random.default_rng(0)
    sizes = np.geomspace(1e-300, 700, 4000)
    x = np.concatenate([sizes, -sizes, rng.uniform(-700, 700, 4000), rng.normal(1, 1e-6, 4000)])
    assert_allclose(*compute_actual_and_expected(x), rtol=1e-15)


def test_extreme_arguments():
    ours, numpys = compute_actual_and_expected(
        np.array([0, np.inf, -np.inf, np.nan, 1e300, -1e300, 800, -800])
    )
    assert_array_equal(ours[1:], numpys[1:])
    assert_allclose(ours[0], numpys[0], rtol=1e-15)
