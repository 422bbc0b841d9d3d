"""The views. NAME is the `View` of that name in the module `_NAME.py`."""

from importlib import import_module

from sgdsweep.errors import InputError
from sgdsweep.spec.base import suggest_option
from sgdsweep_dashboards.view import View

# In the order of the dashboard's tabs.
_NAMES = (
    *("risk", "comparison", "training", "schedule", "concentration", "saturation", "budget"),
    *("stability", "scaling", "frontier", "overlaps", "spectrum", "explore"),
)
VIEWS: dict[str, View] = {
    name: getattr(import_module(f"{__name__}._{name}"), name) for name in _NAMES
}


def get_view(name: str) -> View:
    if name not in VIEWS:
        raise InputError(f"there is no view {name!r}; {suggest_option(name, VIEWS)}")
    return VIEWS[name]
