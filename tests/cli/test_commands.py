import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numba
import pytest

from helpers import ROOT, assert_stores_equal, run_cli, wait_until
from sgdsweep.cli import main
from sgdsweep.runner.driving import progress
from sgdsweep.runner.driving.progress import Progress
from sgdsweep.runner.tasks import compute

SPEC = 'trials = 8\n[grid]\nspectrum = "ramp"\nd = [8, 16]\ngamma = 0.5\n'
SPEC += "[time]\nstop = 2\npoints = 11\n"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run the command line in this process; returns its status and what it printed."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["sgdsweep", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return command


def test_init_then_run(tmp_path):
    assert run_cli("init", cwd=tmp_path).returncode == 0
    assert run_cli("init", cwd=tmp_path).returncode == 2
    ran = run_cli("run", "sweep.toml", cwd=tmp_path)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert re.search(r"median +mean +exact mean +Volterra", ran.stdout)
    assert "Check passed" in ran.stdout
    assert "sgdsweep dashboard data/sweep.zarr" in ran.stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("trials = [", "not valid TOML"),
        (SPEC.replace("gamma", "gama"), "did you mean 'gamma'"),
        (SPEC.replace("trials = 8\n[grid]", "[grid]\ntrials = 8"), "move it to the top"),
        (SPEC.replace("0.5", "nan"), "grid.gamma"),
        (SPEC.replace("stop = 2", "stop = 1e18"), "time.stop"),
        (SPEC.replace("[8, 16]", "1e6").replace("stop = 2", "stop = 1e6"), "core-years"),
        (
            SPEC.replace('"ramp"', '{ kind = "spiked", values = [1, 2, 3, 4, 5, 6, 7, 8, 9] }'),
            "raise d",
        ),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(command, tmp_path, text, message):
    (tmp_path / "good.toml").write_text(SPEC)
    if text:
        (tmp_path / "bad.toml").write_text(text)
    code, printed = command("run", "good.toml", "bad.toml")
    assert code == 2
    assert re.match(f"error: bad.toml: .*{message}", printed)
    assert {path.suffix for path in tmp_path.iterdir()} == {".toml"}


def test_two_specs_cannot_share_a_store(command, tmp_path):
    for name in "a.toml", "b.toml":
        (tmp_path / name).write_text(SPEC)
    code, printed = command("run", "a.toml", "b.toml", "--store", "x.zarr")
    assert (code, "would share the store" in printed) == (2, True)


@pytest.mark.parametrize("arguments", [["--help"], ["init"], ["run", "absent.toml"]])
def test_quick_commands_import_nothing_heavy(tmp_path, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "sgdsweep", *arguments]
    imports = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "typer" in imports
    assert not re.search(r"\| +(dask|xarray|zarr|numba|scipy|pandas)$", imports, re.M)


def test_a_failure_exits_1_and_shows_in_status(command, tmp_path, monkeypatch):
    (tmp_path / "a.toml").write_text(SPEC)
    original = compute.compute_trials
    monkeypatch.setattr(
        compute,
        "compute_trials",
        lambda c, n, p, *rest: original(c, n, p, *rest) if p == "sgd" else 1 / 0,
    )
    assert command("run", "a.toml")[0] == 1
    assert "ZeroDivisionError" in command("status", "data/a.zarr")[1]
    counts = json.loads(command("status", "data/a.zarr", "--json")[1])
    assert [counts[key] for key in ("done", "missing", "failed")] == [16, 0, 16]
    assert "16 trials are unfinished" in command("reduce", "data/a.zarr")[1]


@pytest.mark.long
def test_reduce_redoes_the_reductions(command, full_store, tmp_path):
    shutil.copytree(full_store, tmp_path / "copy.zarr")
    for chunk in (tmp_path / "copy.zarr").glob("*/*_exponent/c*"):
        chunk.unlink()
    code, printed = command("reduce", "copy.zarr")
    assert code == 0
    assert len(printed.splitlines()) <= 30  # each ratio takes three lines, with its interval
    assert printed.startswith("Batch knee")
    assert_stores_equal(tmp_path / "copy.zarr", full_store)


def test_plan_writes_nothing_and_counts_what_is_stored(command, tmp_path):
    (tmp_path / "a.toml").write_text(SPEC)
    assert "32 to simulate, 0 stored" in command("plan", "a.toml")[1]
    assert not (tmp_path / "data").exists()
    command("run", "a.toml")
    (tmp_path / "a.toml").write_text(SPEC.replace("0.5", "[0.5, 9]"))
    printed = command("plan", "a.toml")[1]
    assert "32 to simulate, 32 stored" in printed
    assert "Unstable  2 cells" in printed


@pytest.mark.long
def test_plan_prints_warnings(command, tmp_path):
    (tmp_path / "a.toml").write_text("targets = [1e-9, 5]\n" + SPEC)
    for name in "plan", "run":
        printed = command(name, "a.toml")[1]
        assert "Target 5 is met at the start" in printed
        assert "Target 1e-09 is below the noise floor" in printed
    (tmp_path / "b.toml").write_text(
        SPEC.replace("[8, 16]", "300_000").replace("stop = 2", "stop = 20")
    )
    assert "levels = 256 in spectrum 'ramp' would save" in command("plan", "b.toml")[1]


def test_run_warns_of_lost_atom_and_cells_without_updates(command, tmp_path):
    grid = "spectrum = {kind = 'atoms', values = [1, 100], weights = [99, 1]}\nd = [16, 100]"
    (tmp_path / "a.toml").write_text(f"trials = 2\n[grid]\n{grid}\ngamma = 1\n[time]\nstop = 0.02")
    printed = command("run", "a.toml")[1]
    assert "At d = 16, an atom" in printed and "No update is made in 1 of 2 cells" in printed


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("stability", "The stability limit of γ"),
        ("schedules", "Binning error"),
        ("momentum", "Batch knee"),
        ("digits", "resample"),
        ("features", "student_t"),
        ("own_spectrum", "at t = "),
    ],
)
@pytest.mark.long
def test_shipped_sweeps(command, name, expected):
    code, printed = command("run", ROOT / "sweeps" / f"{name}.toml")
    assert (code, expected in printed, "Check passed" in printed) == (0, True, True)
    assert len(printed.splitlines()) <= 30  # each ratio takes three lines, with its interval


def test_invalid_scheduler_file_is_refused(command, tmp_path):
    (tmp_path / "a.toml").write_text(SPEC)
    code, printed = command("run", "a.toml", "--scheduler", "a.toml")
    assert (code, "is not the file that `dask scheduler" in printed) == (2, True)
    assert not (tmp_path / "data").exists()


def test_plan_uses_stability_limit_of_each_process(command, tmp_path):
    spec = "trials = 1\nprocesses = ['gd']\n[grid]\nspectrum = 'ramp'\nd = 2000\ngamma = 20\n"
    (tmp_path / "a.toml").write_text(spec + "[time]\nstop = 50_000\n")
    printed = command("plan", "a.toml")[1]
    assert "Unstable  0 cells" in printed and "(0.0 s of work" not in printed


def test_a_small_grid_is_printed_whole(command, tmp_path):
    grid = "spectrum = 'ramp'\nd = [8, 9, 10]\ngamma = [0.3, 0.5, 0.7]"
    (tmp_path / "a.toml").write_text(f"trials = 2\n[grid]\n{grid}\n[time]\nstop = 1")
    assert len(re.findall(r"\n +(8|9|10) +0\.[357] ", command("run", "a.toml")[1])) == 9


@pytest.mark.long
def test_first_run_reports_compiling_and_compiles_only_used_kernels(tmp_path):
    (tmp_path / "a.toml").write_text(SPEC.replace("gamma", "average = 'tail'\ngamma"))
    cold = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert "Compiling took" in run_cli("plan", "a.toml", cwd=tmp_path, env=cold).stdout
    assert "Compiling took" not in run_cli("plan", "a.toml", cwd=tmp_path, env=cold).stdout
    assert run_cli("run", "a.toml", cwd=tmp_path, env=cold).returncode == 0
    assert len(list(tmp_path.rglob("fast.advance*.nbc"))) == 1
    assert not list(tmp_path.rglob("general.*.nbc"))


def test_remaining_time_excludes_compilation(monkeypatch, capsys):
    compiler, clock = SimpleNamespace(), SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(progress, "COMPILER", compiler)
    monkeypatch.setattr(progress, "time", clock)
    with progress.show_progress() as report:
        for seconds, fraction, compiler.is_running in (30, 0.1, True), (50, 0.5, False):
            clock.monotonic = lambda seconds=seconds: seconds
            report(Progress(fraction, 2))
    assert capsys.readouterr().out == "compiling, once: 10%\nrunning: 50%, about 25 s left\n"


def test_progress_reports_compilation():
    assert numba.njit(lambda x: x + 1)(1) == 2
    assert Progress(0.0, 2).activity == "compiling, once"
    wait_until(lambda: Progress(0.0, 2).activity == "running", 10)
