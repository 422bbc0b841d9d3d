"""The registered trial engines, and the only code that chooses among them."""

from pkgutil import resolve_name

from sgdsweep.errors import InputError
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.simulate.engine import TrialEngine
from sgdsweep.spec.base import suggest_option

# In order of preference.
_REGISTERED = [
    "sgdsweep.simulate.numba_engine:NumbaEngine",
    "sgdsweep.simulate.jax_engine.engine:JaxEngine",
]
ENGINES: list[TrialEngine] = [resolve_name(name)() for name in _REGISTERED]


def select_engine(config: TrialConfig, cell: Cell) -> TrialEngine:
    """Return the first engine that can run `cell` for the single process of `config`.

    Unless `config.engine` is "auto", only the engine of that name is considered.

    Raises:
        InputError: If none can. The message gives each engine's reason.
    """
    reasons = []
    parameters = cell.custom_parameters | config.custom_parameters
    for engine in (each for each in ENGINES if config.engine in ("auto", each.name)):
        if unsupported := parameters - engine.supported_parameters:
            reason: str | None = f"it does not implement grid.{min(unsupported)}"
        else:
            reason = engine.get_unsupported_reason(config, cell)
        if reason is None:
            return engine
        reasons.append(f"the {engine.name} engine cannot run this sweep: {reason}")
    if not reasons:
        names = ["auto", *(engine.name for engine in ENGINES)]
        raise InputError(
            f"engine: {config.engine!r} is unknown; {suggest_option(config.engine, names)}"
        )
    raise InputError("grid: " + "; ".join(reasons))
