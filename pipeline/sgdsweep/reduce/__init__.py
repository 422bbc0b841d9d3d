"""Reductions: each takes a store's root, or any selection of it, and returns a dataset.

A diverged trial stays in the sample as +inf. A cell with an unfinished trial gives NaN.
"""

from importlib import import_module

from sgdsweep.reduce.declaration import Reduction, Spec
from sgdsweep.store.schema import REDUCED_PARTS

# The group NAME of variables.toml is computed by the function NAME in the module _NAME.py.
REDUCTIONS: dict[str, Reduction] = {
    name: getattr(import_module(f"{__name__}._{name}"), name) for name in REDUCED_PARTS
}
globals().update(REDUCTIONS)
__all__ = list(REDUCTIONS)


def list_missing_requirements(spec: Spec) -> dict[str, str]:
    """Return what `spec` lacks for each reduction that does not apply to it, by group name."""
    missing = {name: each.get_missing_requirement(spec) for name, each in REDUCTIONS.items()}
    return {name: requirement for name, requirement in missing.items() if requirement}
