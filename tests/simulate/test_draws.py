"""Users' stores keep growing only while every trial keeps its draws."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from helpers import FROZEN, simulate


def load_pins(release):
    return json.loads((FROZEN / f"draws{release}.json").read_text())


def is_trained_on_table(pin):
    return "samples" in pin["keys"] and "dataset" in str(pin["keys"])


# Before 0.3.0 a table's training rows were not held out. Such stores do not grow.
PINS = [pin for pin in load_pins(1) + load_pins(2) if not is_trained_on_table(pin)]
PINS += [pytest.param(pin, marks=pytest.mark.long) for pin in load_pins(3)]


@pytest.mark.parametrize("pin", PINS, ids=lambda pin: json.dumps(pin["keys"]))
def test_draws_match_earlier_releases(pin, monkeypatch):
    """Other draws would move every digit; another processor may move the last few."""
    monkeypatch.chdir(FROZEN)
    keys = pin["keys"]
    if keys.get("schedule") == {"kind": "cosine", "warmup": 0.1}:  # which then decayed from k = 0
        k = np.arange(301)
        keys = keys | {"schedule": np.minimum(1, (k + 1) / 30) * (1 + np.cos(np.pi * k / 300)) / 2}
    risk = simulate(trials=2, stop=300, clock="step", points=3, **keys)["risk"]
    assert_allclose(risk[:, 1:].ravel(), pin["risk"], 1e-10)
