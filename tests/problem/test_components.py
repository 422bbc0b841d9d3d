import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sgdsweep.problem.components import compute_principal_components


@pytest.mark.parametrize("spread", [1, 3e7, 1e13])
def test_unevenly_scaled_columns_keep_small_eigenvalues(spread):
    rng = np.random.default_rng(0)
    small = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 3)) * [1, 0.1, 1e-3]
    time = 50 * spread + spread * rng.normal(size=200)
    table = np.c_[small[:, :2], time, small[:, 2], np.full(200, 7.1), 2 * small[:, 0]]
    labels = small @ [1, 10, 100] + time / spread + 0.1 * rng.normal(size=200)
    labels -= labels.mean()
    result = compute_principal_components(table, labels)
    with mpmath.workdps(60):
        centred = mpmath.matrix((table - table.mean(axis=0)).tolist())
        exact = sorted(map(float, mpmath.eigsy(centred.T * centred / 200)[0]), reverse=True)
    assert_allclose(result.eigenvalues, [*exact[:4], 0, 0], 1e-6)
    standard = (table[:, :4] - table[:, :4].mean(axis=0)) / table[:, :4].std(axis=0)
    fit = standard @ np.linalg.lstsq(standard, labels)[0]
    assert_allclose(
        (table - table.mean(axis=0))
        @ result.whitening
        @ (np.sqrt(result.eigenvalues) * result.signal),
        fit,
        atol=1e-6,
    )
    assert result.is_unevenly_scaled == (spread > 1)
