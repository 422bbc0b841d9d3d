import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sgdsweep
from helpers import ROOT, make_sweep, predict
from sgdsweep import InputError, Sweep
from sgdsweep.grid.sweep import TOP_LEVEL_DEFAULTS
from sgdsweep.methods.schedules import (
    CosineDecay,
    ExponentialDecay,
    LinearDecay,
    PowerDecay,
    StepDecay,
    TabulatedSchedule,
    WarmupStableDecay,
)
from sgdsweep.problem.spectra import Ramp

CLEAN = 'trials = 4\n[grid]\nspectrum = "ramp"\nd = [8, 16]\ngamma = 0.5\n[time]\nstop = 2\n'


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gama": 1}, "unknown key 'gama'; did you mean 'gamma'"),
        ({"gamma": -1}, "grid.gamma = -1: it should be greater than 0"),
        ({"gamma": float("nan")}, "grid.gamma = nan"),
        ({"gamma": "0.5"}, "grid.gamma = '0.5'"),
        ({"gamma": []}, "grid.gamma: the list is empty"),
        ({"gamma": 1, "learning_rate": 0.1}, "gamma and learning_rate are both given"),
        ({"d": 0}, "grid.d = 0"),
        ({"d": 2.5}, "grid.d = 2.5"),
        ({"d": True}, "grid.d = True"),
        ({"d": 10**8}, "too large for spectrum 'ramp'"),
        ({"batch": 2, "batch_fraction": 0.5}, "keep one"),
        ({"spectrum": "rmap"}, "did you mean 'ramp'"),
        ({"optimizer": "adamw"}, "weight_decay is AdamW"),
        ({"spectrum": "power_law"}, "grid.spectrum.alpha is missing"),
        ({"spectrum": ["ramp", "ramp"]}, "two entries are labelled 'ramp'"),
        ({"spectrum": {"kind": "file", "path": "absent.csv"}}, "no file at"),
        ({"gamma": {"start": 0, "stop": 1, "num": 3, "spacing": "log"}}, "above 0"),
        ({"d": range(1, 2001), "gamma": np.arange(1, 1001)}, "2,000,000 cells, over the limit"),
        ({"trials": 10**6, "points": 10**4}, "one cell would take"),
        ({"horizon": 5}, "beyond time.stop"),
        ({"features": "resample"}, "needs a dataset"),
        ({"signal": "fitted"}, "needs a dataset with a target"),
        ({"features": "rademacher", "spectrum": {"kind": "ramp", "levels": 4}}, "cannot use"),
        ({"features": {"kind": "student_t", "df": 3}, "stability_fraction": 0.5}, "have none"),
    ],
)
def test_bad_input_names_its_cause(keys, message):
    with pytest.raises(InputError, match=message):
        make_sweep(**keys)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.upper(),
        CLEAN.replace("[8, 16]", "[16.0, 8, 8]"),
    ],
)
def test_spec_file_variants_are_equivalent(tmp_path, text):
    (tmp_path / "clean.toml").write_text(CLEAN)
    (tmp_path / "other.toml").write_bytes(text.encode())
    clean, other = (Sweep.from_toml(tmp_path / name) for name in ("clean.toml", "other.toml"))
    assert other.to_dict() == clean.to_dict()


@pytest.mark.parametrize("key", ["trials", *TOP_LEVEL_DEFAULTS])
def test_top_level_key_under_grid_is_located(key):
    with pytest.raises(InputError, match="move it to the top"):
        Sweep(trials=1, grid={"spectrum": "ramp", "d": 4, "gamma": 1, key: 1}, time={"stop": 1})


def test_labels_and_lists():
    grid = make_sweep(
        spectrum=[
            {"kind": "power_law", "alpha": [1.5, 2]},
            {"kind": "marchenko_pastur", "ratio": 0.25, "name": "mp"},
        ],
        batch={"start": 4, "stop": 8192, "num": 12, "spacing": "log"},
        sigma=[0.1],
        momentum=0.5,
    )
    labels = [spectrum.label for spectrum in grid.axes["spectrum"]]
    assert labels == ["power_law(alpha=1.5)", "power_law(alpha=2)", "mp"]
    assert grid.axes["batch"] == [2**n for n in range(2, 14)]
    assert grid.dims == ("spectrum", "d", "batch", "sigma", "gamma")


@given(st.lists(st.floats(1e-6, 1e6), min_size=1, max_size=8))
def test_axes_are_sorted_and_selectable(values):
    axis = make_sweep(gamma=[*values, 0.1 + 0.2]).axes["gamma"]
    assert axis == sorted(set(axis))
    assert 0.3 in axis


@pytest.mark.parametrize("path", sorted((ROOT / "sweeps").glob("*.toml")), ids=lambda p: p.stem)
def test_resolved_spec_round_trips(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    resolved = Sweep.from_toml(path).to_dict()
    assert Sweep(**resolved).to_dict() == resolved


@pytest.mark.parametrize(
    ("clock", "stop", "last"),
    [("epoch", 0.29, 29), ("step", 7, 7), ("sample", 30, 7), ("flow", 3, 600)],
)
def test_clocks(clock, stop, last):
    assert predict(d=100, batch=4, gamma=0.5, clock=clock, stop=stop).step[-1] == last


def test_log_time_starts_at_zero():
    assert predict(spacing="log", stop=100, points=6).t.values.tolist() == [
        0,
        0.01,
        0.1,
        1,
        10,
        100,
    ]


def test_step_size_and_batch_keys():
    ramp = {"d": 1024, "batch_fraction": 0.5}
    assert predict(**ramp, gamma=3).batch == 512
    assert predict(**ramp, learning_rate=0.25).gamma == 256
    assert predict(**ramp, rule_fraction=1).gamma == pytest.approx(2046, abs=0.01)
    assert predict(**ramp, stability_fraction=1).gamma == pytest.approx(1191.66145769)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (LinearDecay(), [1, 0.75, 0.5, 0.25]),
        (CosineDecay(), [1, 0.853553, 0.5, 0.146447]),
        (PowerDecay(exponent=1.0, scale=2.0), [1, 2 / 3, 0.5, 0.4]),
        (WarmupStableDecay(decay=0.5, warmup=0.5), [0.5, 1, 1, 0.5]),
        (LinearDecay(final=0.2), [1, 0.8, 0.6, 0.4]),
        (ExponentialDecay(final=1 / 16), [1, 0.5, 0.25, 0.125]),
        (StepDecay(at=[0.25, 0.6], factor=0.5), [1, 0.5, 0.5, 0.25]),
        (TabulatedSchedule(values=[0.0, 2.0, 1.0]), [0, 1, 2, 1.5]),
    ],
)
def test_schedules(schedule, factors):
    assert schedule.compute_factors(np.arange(4.0), 4) == pytest.approx(factors, abs=1e-6)


@pytest.mark.parametrize("stop", [1e16, 1e12])
def test_a_sweep_beyond_the_limits_is_refused_before_its_spectra_are_built(monkeypatch, stop):
    built, original = [], Ramp.compute_eigenvalues
    monkeypatch.setattr(
        Ramp, "compute_eigenvalues", lambda self, d: built.append(d) or original(self, d)
    )
    with pytest.raises(InputError, match=r"lower"):
        sgdsweep.graph(make_sweep(d=[9_000_000, 10_000_000], clock="step", stop=stop))
    assert max(built, default=0) <= 10**5


@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        ({"weight_decay": 1e300}, "1e+100"),
        ({"schedule": {"kind": "exponential", "final": 0}}, "1e-12"),
    ],
)
def test_a_limit_is_printed_briefly(keys, limit):
    with pytest.raises(InputError) as refusal:
        make_sweep(**keys)
    assert str(refusal.value).endswith(f"equal to {limit}")
