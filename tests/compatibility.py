"""The tables of docs/compatibility.md, from the answers of the engines and the predictors."""

import numpy as np

import sgdsweep
from sgdsweep.grid.cells import Cells
from sgdsweep.simulate.engines import ENGINES, select_engine
from sgdsweep.store.schema import PREDICTIONS
from sgdsweep.theory.predictors import select_predictor

BASE_GRID = {"spectrum": "ramp", "d": 64, "gamma": 0.5}
NOISY_SMALL_STEPS = {"gamma": 0.01, "sigma": 1}  # where only a rule's own properties can fail it
ALIGNED_START = {"kind": "random", "overlap": 0.9}
MIXTURE = {"kind": "mixture", "layout": "opposite"}
TWO_LAYER = {"kind": "two_layer", "width": 2}


@sgdsweep.optimizer
def soft_sign(w, g, eta):
    return w - eta * g / (1 + abs(g))


@sgdsweep.optimizer
def hard_sign(w, g, eta):
    return w - eta * np.sign(g)


# Each entry holds the grid keys that differ from BASE_GRID.
MODELS = {
    "`vector`": {},
    "`vector`, logistic": {"loss": "logistic"},
    "`multi_output`": {"model": {"kind": "multi_output", "outputs": 4}},
    "`bilinear`": {"model": "bilinear"},
    "`softmax`": {"model": {"kind": "softmax", "classes": 2}},
    "`two_layer`": {"model": TWO_LAYER, "init": ALIGNED_START},
}
OPTIMIZERS = {
    "`sgd`": {},
    "`sgd` with momentum": {"optimizer": {"kind": "sgd", "momentum": 0.9}},
    "`nesterov`": {"optimizer": {"kind": "nesterov", "momentum": 0.9}},
    "`dana`": {"optimizer": {"kind": "dana", "decay": 0.5}},
    **{
        f"`{kind}`": {"optimizer": kind}
        for kind in ["sign", "adam", "rmsprop", "adagrad", "adagrad_norm", "lion", "muon"]
    },
    "`sign` with momentum": {"optimizer": {"kind": "sign", "momentum": 0.9}},
    "`optax` (Prodigy)": {"optimizer": {"kind": "optax", "function": "contrib.prodigy"}},
    "your own rule, sign(g)": {"optimizer": hard_sign},
    "your own rule, g / (1 + abs(g))": {"optimizer": soft_sign},
}
SETTINGS = {
    "a schedule": {"schedule": "cosine"},
    "a batch schedule": {"batch_schedule": {"kind": "step", "at": [0.5]}},
    "weight decay": {"weight_decay": 0.01},
    "an average": {"average": "tail"},
    "clipping": {"clip": 1},
    "a random basis": {"basis": "random"},
    "a random start": {"init": "random"},
    "`rademacher` features": {"features": "rademacher"},
    "`mixture` features": {"features": MIXTURE},
    "`student_t` noise": {"noise": {"kind": "student_t", "df": 5}},
    "a training set": {"samples": 256},
    "`random_features`": {"embedding": "random_features"},
    "a preconditioner": {"preconditioner": "power"},
    "a test spectrum": {"test_spectrum": "isotropic"},
}


def make_example(grid):
    return sgdsweep.Sweep(trials=1, processes=["sgd"], grid=BASE_GRID | grid, time={"stop": 8})


def describe_cell(grid):
    """Return the engine and the kind of prediction of the cell with the keys `grid`, as text."""
    try:
        cells = Cells(make_example(grid))
        config, (cell,) = cells.get_config(0), cells.build_cells([0])
        engine = select_engine(config, cell)
    except sgdsweep.InputError:
        return "refused"
    kind = select_predictor(config, cell).get_kind(config, cell)
    if kind == "measured_mean_field":  # which is known only once the rule has passed its tests
        theory = sgdsweep.predict(make_example(grid | NOISY_SMALL_STEPS))
        kind = list(PREDICTIONS)[theory.prediction.item()]
    prediction = (
        f"none ({list(PREDICTIONS).index(kind)})"
        if kind.startswith("none")
        else kind.replace("_", " ")
    )
    return prediction if engine is ENGINES[0] else f"{prediction}, {engine.name.upper()}"


def build_rows(variants, common_keys=frozendict()):
    """Return a header and a row for each of `variants`, with a column for each model."""
    rows = [
        (label, *(describe_cell(model | keys | common_keys) for model in MODELS.values()))
        for label, keys in variants.items()
    ]
    return ("", *MODELS), rows


def build_tables():
    """Return the header and the rows of each table, by its name in the page."""
    return {
        "optimizers": build_rows(OPTIMIZERS),
        "sgd_settings": build_rows(SETTINGS),
        "adam_settings": build_rows(SETTINGS, {"optimizer": "adam"}),
    }
