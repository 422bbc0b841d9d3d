"""Read and check all the specs of a command, before anything is written."""

import gc
from pathlib import Path

from sgdsweep.errors import InputError
from sgdsweep.grid.sweep import Sweep
from sgdsweep.store.metadata import resolve_store_path
lazy from sgdsweep.cli.precompile import start_precompiling
lazy from sgdsweep.runner.api import PreparedSweep


def prepare_jobs(
    specs: list[Path], store: str | None, device: str, *, overwrite: bool
) -> list[PreparedSweep]:
    """Return a job for each spec file, with `store` or else data/SPEC.zarr. Writes nothing."""
    sweeps = [Sweep.from_toml(spec).with_device(device) for spec in specs]
    stores = [store or f"data/{spec.stem}.zarr" for spec in specs]
    owners: dict[Path, Path] = {}
    for spec, path in zip(specs, stores, strict=True):
        if (resolved := resolve_store_path(path)) in owners:
            raise InputError(
                f"{owners[resolved]} and {spec} would share the store {path}; "
                "run them one by one, each with its own --store"
            )
        owners[resolved] = spec

    if sweeps[0].trials:
        start_precompiling(specs[0])

    gc.freeze()  # the imported libraries hold no garbage
    jobs = []
    for spec, sweep, path in zip(specs, sweeps, stores, strict=True):
        try:
            jobs.append(PreparedSweep(sweep, path, overwrite=overwrite))
        except InputError as error:
            raise InputError(f"{spec}: {error}") from None
    return jobs
