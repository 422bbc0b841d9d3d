"""Sweeps of awkward shapes, each beside what `sgdsweep plan` said it would take."""

from benchmarks import interfaces, timing

RAMP = "spectrum = 'ramp'; "
POWER_LAW = "spectrum = {kind = 'power_law', alpha = 1.3}; "
SHAPES = {
    "odd d": ("trials = 24", RAMP + "d = [37, 331, 2477]; gamma = [0.4, 1.1]", "stop = 8"),
    "one trial": ("trials = 1", RAMP + "d = 20011; gamma = [0.4, 1.1]", "stop = 8"),
    "10,000 trials": ("trials = 10000", RAMP + "d = [20, 50, 125]; gamma = 1", "stop = 8"),
    "5,000 times": (
        "trials = 50",
        RAMP + "d = [100, 300, 900]; gamma = [0.4, 1.1]",
        "stop = 8; points = 5000",
    ),
    "3,000 cells that share nothing": (
        "trials = 4",
        RAMP + "d = {start = 5, stop = 104, num = 100}; gamma = 1; "
        "batch = {start = 1, stop = 30, num = 30}",
        "stop = 2; points = 21",
    ),
    "σ = 0, far past underflow": (
        "trials = 16; processes = ['sgd', 'gd']",
        "spectrum = {kind = 'ramp', low = 0.3}; d = 200; gamma = [0.5, 1]; sigma = 0",
        "stop = 5000",
    ),
    "mostly unstable": ("trials = 32", RAMP + "d = 1000; gamma = [1, 6, 12, 50]", "stop = 100"),
    "schedules and momentum": (
        "trials = 16",
        RAMP + "d = 500; gamma = 0.3; momentum = [0, 0.7]; schedule = ['linear', 'cosine']",
        "stop = 200",
    ),
    "Student's t, B = 16": (
        "trials = 16; processes = ['sgd']",
        RAMP + "d = 300; batch = 16; gamma = 2; features = {kind = 'student_t', df = 5}",
        "stop = 60",
    ),
    "random features": (
        "trials = 16; processes = ['sgd']",
        POWER_LAW + "embedding = 'random_features'; d = [300, 700, 1500]; stability_fraction = 0.5",
        "stop = 1e5; clock = 'step'; spacing = 'log'",
    ),
    "tuned schedules": (
        "trials = 8; processes = ['sgd']",
        POWER_LAW + "d = [200, 500]; tuned_fraction = 1; schedule = ['linear', 'cosine']",
        "stop = 200",
    ),
    "DANA and Nesterov": (
        "trials = 16; processes = ['sgd']",
        POWER_LAW + "d = 900; stability_fraction = 0.3; "
        "optimizer = [{kind = 'dana', decay = 0.8}, {kind = 'nesterov', momentum = 0.5}]",
        "stop = 2e5; clock = 'step'; spacing = 'log'",
    ),
    "several passes": (
        "trials = 16; processes = ['sgd']",
        RAMP + "d = 300; sample_ratio = [0.7, 3]; gamma = [0.3, 0.6]",
        "stop = 1000",
    ),
    "Adam and Lion in a random basis": (
        "trials = 16",
        POWER_LAW + "d = [150, 450]; batch = 8; basis = 'random'; optimizer = ['adam', 'lion']; "
        "learning_rate = [1e-4, 1e-3]",
        "stop = 2e4; clock = 'step'",
    ),
    "tuned sign descent": (
        "trials = 16",
        POWER_LAW + "d = [90, 700]; optimizer = 'sign'; tuned_fraction = 1; schedule = 'linear'",
        "stop = 5e4; clock = 'step'",
    ),
    "an optimal schedule": (
        "trials = 16; processes = ['sgd']",
        POWER_LAW + "d = [300, 900]; schedule = 'optimal'; tuned_fraction = 1",
        "stop = 3e4; clock = 'step'",
    ),
    "a batch ramp": (
        "trials = 16; processes = ['sgd']",
        POWER_LAW + "d = 700; batch = [2, 8]; stability_fraction = 0.4; "
        "batch_schedule = {kind = 'step', at = [0.3, 0.6]}",
        "stop = 1e6; clock = 'sample'",
    ),
    "logistic and Huber losses": (
        "trials = 16",
        RAMP + "d = [230, 1100]; batch = [1, 12]; loss = ['logistic', 'huber']; gamma = 1",
        "stop = 30",
    ),
    "fresh training sets": (
        "trials = 16; processes = ['sgd']; fresh_problems = true",
        RAMP + "d = 200; sample_ratio = [0.7, 3]; gamma = 0.4",
        "stop = 300",
    ),
}

timing.print_heading(*interfaces.COLUMNS)
for name, tables in SHAPES.items():
    interfaces.measure_sweep(name, *tables)
