"""`sgdsweep.observable`, and the built-in `weights`."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from dask.distributed import Client

import sgdsweep
from helpers import assert_stores_equal, make_sweep, simulate
from sgdsweep.grid.cells import Cells

KEYS = {"trials": 3, "d": 6, "processes": "sgd", "points": 4}
VALUES = np.arange(6, 0, -1) / 6


@sgdsweep.observable
def mode_risk(w, w_star, eigenvalues):
    """Each mode's part of the risk."""
    return eigenvalues * (w - w_star) ** 2 / 2


def create_scaled_norm(scale):
    @sgdsweep.observable
    def scaled_norm(w, order=2):
        return scale * jnp.linalg.norm(w, order)

    return scaled_norm


def get_digest(observable):
    (_, definition) = make_sweep(observables=observable).observable_definitions.values()
    return definition.digest


def test_digest_covers_closures_and_defaults():
    def total(w, scale=1.0):
        return scale * w.sum()

    assert get_digest(create_scaled_norm(2)) == get_digest(create_scaled_norm(2))
    assert get_digest(create_scaled_norm(2)) != get_digest(create_scaled_norm(3))
    before = get_digest(sgdsweep.observable(total))
    total.__defaults__ = (2.0,)
    assert get_digest(sgdsweep.observable(total)) != before
    assert make_sweep(observables=[mode_risk, mode_risk]).observables == ["risk", "mode_risk"]


@pytest.mark.long
def test_function_gets_the_observed_weights_in_the_eigenbasis():
    keys = {"optimizer": "adam", "basis": "random", "average": "tail", "gamma": 0.1}
    trials = simulate(**KEYS | keys, observables=[mode_risk, "weights", create_scaled_norm(2)])
    w = trials["weights"][..., 0]
    np.testing.assert_allclose(trials["mode_risk"], VALUES * (w - 6**-0.5) ** 2 / 2, atol=1e-14)
    np.testing.assert_allclose(trials["mode_risk"].sum(axis=-1), trials["risk"])
    np.testing.assert_allclose(trials["scaled_norm"], 2 * np.linalg.norm(w, axis=-1))


@pytest.mark.long
def test_function_may_make_the_first_call_of_a_jitted_function():
    """That call imports a module from compiled code, which needs the caller's `__builtins__`."""
    script = (
        "import jax.numpy as jnp, sgdsweep\n"
        "from sgdsweep.spec.processes import WeightShape\n"
        "norm = sgdsweep.observable(lambda w: jnp.linalg.norm(w)).create_observable()\n"
        "assert norm.get_shape(WeightShape(3), True) == ()\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_shape_follows_the_model():
    @sgdsweep.observable
    def cross_moments(w, w_star):
        return w.T @ w_star

    def get_sizes(model):
        sweep = make_sweep(**KEYS, observables=cross_moments, model=model, init="random")
        return list(Cells(sweep).observable_sizes["cross_moments"].values())

    assert get_sizes("vector") == []
    assert get_sizes({"kind": "multi_output", "outputs": 1}) == [1, 1]
    assert get_sizes({"kind": "two_layer", "width": 3, "teacher_width": 2}) == [3, 2]


@pytest.mark.long
def test_store_is_equal_on_worker_processes_and_refuses_other_code(run, tmp_path):
    keys = KEYS | {"observables": [mode_risk, create_scaled_norm(2)], "gamma": [1, 1e9]}
    tree = run(**keys)
    assert tree.mode_risk.dims[-3:] == ("trial", "t", "mode_risk_0")
    assert "Each mode's part of the risk" in tree.mode_risk.description
    stable = tree.sel(gamma=1)
    np.testing.assert_allclose(stable["bands/mode_risk_mean"], stable.mode_risk.mean("trial"))
    assert np.isposinf(tree.mode_risk.sel(gamma=1e9).isel(t=-1)).all()
    with Client(n_workers=1, threads_per_worker=1, dashboard_address=None) as processes:
        sgdsweep.run(make_sweep(**keys), tmp_path / "b.zarr", processes)
    assert_stores_equal(tmp_path / "a.zarr", tmp_path / "b.zarr")
    with pytest.raises(sgdsweep.InputError, match="'scaled_norm' has other code"):
        run(**keys | {"observables": [mode_risk, create_scaled_norm(3)]})


def branch_on_weight(w):
    return 1.0 if w[0] > 0 else 0.0


def call_numpy(w):
    return np.abs(w)


def return_nothing(w):
    pass


def return_complex(w):
    return jnp.fft.fft(w)


def return_outer_product(w):
    return jnp.outer(w, w)


@pytest.mark.parametrize(
    ("function", "keys", "message"),
    [
        (branch_on_weight, {}, r"(?s)it branches on a value.*test_user_observables\.py"),
        (call_numpy, {}, "use jax.numpy"),
        (return_nothing, {}, r"'return_nothing' fails on weights of shape \(6,\)"),
        (return_complex, {}, "its value is complex"),
        (return_outer_product, {"d": 1001}, "from 1 to 1,000,000 values"),
        (return_outer_product, {"engine": "numba"}, "does not record the observable"),
        (lambda w: w, {}, "<lambda>"),
        (lambda weights: weights, {}, "'weights' is unknown"),
    ],
)
def test_unusable_function_is_refused_before_writing(run, tmp_path, function, keys, message):
    with pytest.raises(sgdsweep.InputError, match=message):
        run(**KEYS | keys, observables=sgdsweep.observable(function))
    assert not list(tmp_path.iterdir())


def test_function_without_decorator_is_refused():
    with pytest.raises(sgdsweep.InputError, match=r"needs the decorator @sgdsweep\.observable"):
        make_sweep(observables=[call_numpy])
