import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad

from sgdsweep.problem.spectra import Atoms, MarchenkoPastur


@pytest.mark.parametrize("ratio", [0.01, 0.25, 0.999, 1.0, 2.5])
def test_marchenko_pastur_quantiles(ratio):
    d, low, high = 40, (1 - ratio**0.5) ** 2, (1 + ratio**0.5) ** 2

    def density(root):  # in √(λ − low), which is smooth at the edge
        value = low + root**2
        return 2 * root**2 * np.sqrt(high - value) / (2 * np.pi * ratio * value)

    zeros = max(0, 1 - 1 / ratio)
    values = MarchenkoPastur(ratio=ratio).compute_eigenvalues(d)
    assert np.sum(values == 0) == round(zeros * d)
    for index in np.flatnonzero(values):
        mass = quad(density, 0, np.sqrt(values[index] - low), epsabs=1e-12, points=[low**0.5])[0]
        assert zeros + mass == pytest.approx((index + 0.5) / d, abs=1e-10)


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=6), st.integers(1, 10**9))
def test_atom_multiplicities_sum_to_d(weights, d):
    counts = Atoms(values=[1.0] * len(weights), weights=weights).get_multiplicities(d)
    assert counts.sum() == d
    assert np.abs(counts - np.array(weights) / sum(weights) * d).max() < 1
