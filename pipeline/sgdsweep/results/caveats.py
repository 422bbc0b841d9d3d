"""The verdict of the built-in check, and what a reader of a store's results should heed."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from sgdsweep.reduce import REDUCTIONS
from sgdsweep.reduce.estimates import REASON_CODES
from sgdsweep.reduce.masks import has_kind
from sgdsweep.results.answer import select_main_process
from sgdsweep.results.reasons import EXACT, PENDING, describe_prediction, explain_missing_fit
from sgdsweep.results.text import format_cell, format_count, format_ratio
from sgdsweep.store import legacy_formats
from sgdsweep.store.metadata import get_spec

FALSE_ALARM_RATE = 1e-3  # of the check, over a whole run
_MIN_DOMINANT_SHARE, _MIN_TRIALS_FOR_DOMINANCE = 0.5, 8


class Finding(NamedTuple):
    """A sentence about a store, and the cell that shows it best."""

    text: str
    group: str = ""  # whose view shows it; "" for the risk curves
    cell: Mapping[str, Any] = frozendict()


def is_dominated(share: Any, trial_count: int) -> Any:
    """Return whether one trial decides a mean, given its `largest_trial_share`."""
    return (share > _MIN_DOMINANT_SHARE) & (trial_count >= _MIN_TRIALS_FOR_DOMINANCE)


def _find_maximum(array: xr.DataArray) -> tuple[float, dict[str, Any]]:
    """Return the largest value, and its labels along the dimensions that vary."""
    values = np.nan_to_num(array.values.astype(float), nan=-np.inf, posinf=np.inf)
    index = np.unravel_index(values.argmax(), values.shape)
    pairs = zip(array.dims, index, strict=True)
    cell = {str(dim): array[dim].values.tolist()[i] for dim, i in pairs if array.sizes[dim] > 1}
    return float(values[index]), cell


def _format_suffix(cell: Mapping[str, Any]) -> str:
    return f" [{format_cell(cell)}]" if cell else ""


def _format_share(mask: xr.DataArray) -> str:
    return f"{int(mask.sum()):,} of {mask.size:,}"


def evaluate_check(tree: xr.DataTree) -> tuple[bool | None, Finding | None]:
    """Return whether the check passed, which is None if nothing was tested, and its sentence."""
    if "check" not in tree.children:
        return None, None
    check = tree["check"].to_dataset()
    p_values = check.mean_p_value.values
    tested_count, untested = int(np.isfinite(p_values).sum()), ""
    if "mean_p_value_reason" in check:  # an older store gains it by `sgdsweep reduce`
        codes = check.mean_p_value_reason.values[np.isnan(p_values)]
        counts = Counter(np.where(codes > 0, codes, REASON_CODES["unfinished"]).tolist())
        untested = "; ".join(
            f"{count:,}" * (len(counts) > 1) + f", as {explain_missing_fit(code)}"
            for code, count in counts.most_common()
        )
        untested = f" ({untested})" if len(counts) > 1 else untested
    if not tested_count:
        return None, Finding(f"Check of the means: none tested{untested}.")
    error, cell = _find_maximum(abs(check.mean_error))
    if np.nanmin(p_values) * tested_count < FALSE_ALARM_RATE:
        text = f"CHECK FAILED: a trial mean is {error:.1f} standard errors from the exact mean"
        return False, Finding(f"{text}{_format_suffix(cell)}.", "", cell)
    tested = format_count(tested_count, "curve")
    text = f"Check passed: the trial means match the exact mean ({tested} tested)."
    if other_count := p_values.size - tested_count:
        text += f" The test does not apply to {other_count:,} more{untested}."
    return True, Finding(text, "", cell)


def iter_caveats(tree: xr.DataTree) -> Iterator[Finding]:
    yield from _iter_prediction_caveats(tree)
    if "stability" in tree.children:
        yield from _iter_stability_caveats(tree)
    attrs: Any = legacy_formats.DEFAULT_ATTRS | tree.attrs
    for fault in legacy_formats.iter_incompatibilities(attrs, get_spec(tree)):
        yield Finding(f"Out of date: {fault.message}; run the spec into a new store.")
    for group in (group for group in REDUCTIONS if group in tree.children):
        for name, text in REDUCTIONS[group].caveats.items():
            if (mask := select_main_process(tree, f"{group}/{name}").load()).any():
                yield Finding(f"{_format_share(mask)} {text}.", group, _find_maximum(mask)[1])


def _iter_prediction_caveats(tree: xr.DataTree) -> Iterator[Finding]:
    root, codes = tree.to_dataset(), select_main_process(tree, "prediction").load()
    has_ratios = "check" in tree.children and "prediction_ratio" in tree["check"]
    for code in sorted(set(np.unique(codes).tolist()) - {EXACT, PENDING}):
        text = f"Prediction in {_format_share(codes == code)} cells: {describe_prediction(code)}"
        _, cell = _find_maximum(codes == code)
        if has_ratios:
            ratios = select_main_process(tree, "check/prediction_ratio").where(codes == code)
            if ratios.notnull().any():
                _, cell = _find_maximum(np.fmax(ratios, 1 / ratios))
                ratio = format_ratio(ratios.sel(cell).item())
                text += f", at its worst time {ratio} the trial mean{_format_suffix(cell)}"
        yield Finding(f"{text}.", "", cell)
    if has_kind(root, "order", "reshuffle").any():
        text = "The predictions are for rows drawn with replacement; reshuffling has less noise."
        yield Finding(text, "training")
    if "tuning_capped" in root and (is_capped := root.tuning_capped.load()).any():
        text = (
            f"In {_format_share(is_capped)} cells, tuning stopped at the largest γ that is surely "
            "stable on the rows; a larger one may be better."
        )
        yield Finding(text, "", _find_maximum(is_capped)[1])
    error, cell = _find_maximum(root.binning_error)
    if error > 0:
        text = f"Binning error: at most {error:.2g} of the exact mean{_format_suffix(cell)}."
        yield Finding(text, "", cell)


def _iter_stability_caveats(tree: xr.DataTree) -> Iterator[Finding]:
    data = tree["stability"].to_dataset()
    process_dims = {"process"} & {*data.unstable.dims}  # format 1 has one flag for all processes
    unstable_count = int(data.unstable.any(process_dims).sum())
    diverged_count = int((data.diverged > 0).any("process").sum()) if "diverged" in data else 0
    parts = [f"{format_count(unstable_count, 'cell')} unstable"] * bool(unstable_count)
    parts += [f"trials diverged in {format_count(diverged_count, 'cell')}"] * bool(diverged_count)
    if parts:
        yield Finding(f"Stability: {'; '.join(parts)}.", "stability")
    if "largest_trial_share" in data:
        shares = select_main_process(tree, "stability/largest_trial_share").load()
        shares = shares.where(~select_main_process(tree, "stability/unstable"))
        if (mask := is_dominated(shares, get_spec(tree)["trials"])).any():
            share, cell = _find_maximum(shares)
            text = (
                f"One trial dominates the final mean risk in {_format_share(mask)} cells, "
                f"with up to {share:.0%} of it{_format_suffix(cell)}; compare the medians too."
            )
            yield Finding(text, "", cell)
