"""How a flag is combined over the problems of a sweep with `fresh_problems`."""

import numpy as np
import pytest

from helpers import predict


@pytest.mark.long
def test_cell_is_unstable_if_any_trial_has_an_unstable_problem():
    """The flag then rises below the mean of the problems' limits, and never above it."""
    keys = {"embedding": "random_features", "d": 4, "processes": "sgd", "fresh_problems": True}
    limit = predict(trials=8, **keys).process_gamma_max.item()
    data = predict(trials=8, gamma=limit * np.array([0.05, 0.99, 1.01]), **keys)
    assert data.expected_unstable.values.tolist() == [False, True, True]
