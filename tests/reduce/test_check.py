"""The comparison of trial means with a prediction that is not exact."""

import numpy as np
import pytest
import xarray as xr

from sgdsweep import reduce
from sgdsweep.results.text import format_ratio


@pytest.mark.parametrize(
    ("predicted", "expected_text"),
    [([1, 2, 1 / 9.65], "9.65× below"), ([1, 3, 0.5], "3× above"), ([1, 1, 0], "inf× below")],
)
def test_prediction_ratio_is_the_farthest_from_one_in_logarithms(predicted, expected_text):
    data = xr.Dataset(
        {
            "risk": (("trial", "t"), np.ones((8, 3))),
            "predicted_risk": ("t", np.array(predicted, float)),
            "step": ("t", [0, 1, 2]),
        }
    ).assign(expected_risk=np.nan, predicted_std=np.nan, last_update=2, expected_unstable=False)
    ratio = reduce.check(data.assign(batch=1)).prediction_ratio.item()
    assert format_ratio(ratio) == expected_text
