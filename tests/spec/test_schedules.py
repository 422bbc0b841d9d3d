import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from helpers import make_sweep

K = 200


def compute_factors(**schedule):
    (actual,) = make_sweep(schedule=schedule).axes["schedule"]
    return actual.compute_factors(np.arange(float(K)), K)


@pytest.mark.parametrize(
    ("keys", "decay"),
    [
        ({"kind": "linear", "final": 0.1}, optax.linear_schedule(1, 0.1, 140)),
        ({"kind": "cosine"}, optax.cosine_decay_schedule(1, 140)),
        ({"kind": "exponential", "final": 0.01}, optax.exponential_decay(1, 140, 0.01)),
        ({"kind": "power", "exponent": 0.5}, lambda k: (1.0 + np.maximum(k, 0)) ** -0.5),
        ({"kind": "table", "values": [1, 0.5]}, optax.linear_schedule(1, 0.5, 140)),
    ],
)
def test_decay_after_warmup_matches_optax(keys, decay):
    theirs = optax.join_schedules([optax.linear_schedule(0, 1, 60), decay], [60])
    assert_allclose(compute_factors(**keys, warmup=0.3), theirs(np.arange(K)), atol=1e-6)


@pytest.mark.parametrize("warmup", [0.001, 0.33, 0.9, 0.995])
@pytest.mark.parametrize(
    "keys", [{"kind": "wsd", "decay": 0.5}, {"kind": "step", "at": [0.2]}, {"kind": "cosine"}]
)
def test_a_warmup_always_reaches_the_step_size(keys, warmup):
    assert compute_factors(**keys, warmup=warmup).max() == pytest.approx(1)
