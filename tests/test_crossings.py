"""The time at which a sampled curve reaches a target."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sgdsweep.crossings import find_crossing_indices, interpolate_crossing


@given(st.lists(st.sampled_from([0, 1, 2, 3, np.inf]), min_size=1), st.integers(0, 3))
def test_crossing_indices_match_literal_scan(curve, target):
    indices = range(len(curve) + 1)
    first = next(i for i in indices if i == len(curve) or curve[i] <= target)
    settled = next(i for i in indices if all(value <= target for value in curve[i:]))
    assert find_crossing_indices(np.array(curve), target) == (first, settled)


def test_interpolation_is_exact_for_exponential_curve():
    steps, targets = np.array([0, 100, 1000]), np.exp([1, -0.305, -4.562, -11])
    curve = np.exp(-steps / 100)
    indices, _ = find_crossing_indices(curve, targets)
    assert interpolate_crossing(curve, steps, targets, indices).tolist() == [0, 31, 457, np.inf]
