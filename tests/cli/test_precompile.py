"""The second process of a first run compiles every kernel that the sweep needs."""

from helpers import make_sweep
from sgdsweep.cli import precompile


def test_cells_from_across_the_grid_are_simulated_unless_large_and_dense(monkeypatch):
    calls = set()

    def record_call(problem, config, cells, trials):
        calls.update((problem.d, config.basis.kind, config.batch, cell.horizon) for cell in cells)

    monkeypatch.setattr(precompile, "simulate", record_call)
    keys = {"d": [8, 2000], "basis": ["eigen", "random"], "batch": [1, 4], "optimizer": "adam"}
    precompile.compile_kernels(make_sweep(**keys))
    problems = (8, "eigen"), (8, "random"), (2000, "eigen")
    assert calls == {(*problem, batch, 1) for problem in problems for batch in (1, 4)}
