"""The view `overlaps` and the finding on the escape, on a store of a two-layer network."""

import pytest
from numpy.testing import assert_array_equal

import sgdsweep
from pages import render_view


@pytest.mark.long
def test_overlaps_show_the_mean_or_one_trial_beside_its_prediction(run):
    tree = run(
        spectrum="isotropic",
        d=[400, 3600],
        model={"kind": "two_layer", "width": 2},
        init={"kind": "random", "overlap": 0.1},
        observables=["teacher_overlap", "student_overlap"],
        stop=100,
        points=51,
    )
    sources = {400: "first trial", 3600: "mean of 8 trials"}
    for d, layer in sources.items():
        plots, notes = render_view(tree, "overlaps", d=d)
        cell = tree.dataset.sel(d=d).squeeze()
        for plot, name in zip(plots, ["teacher_overlap", "student_overlap"], strict=False):
            assert plot.keys() == {layer, "predicted overlaps"}
            trials, theory = (
                plot[key][0].y.reshape(4, -1)[:, :-1].T for key in (layer, "predicted overlaps")
            )
            stored = cell[name].isel(trial=0) if d == 400 else cell[name].mean("trial")
            assert trials == pytest.approx(stored.values.reshape(-1, 4))
            assert_array_equal(theory, cell[f"predicted_{name}"].values.reshape(-1, 4))
            assert trials[0] == pytest.approx(theory[0], abs=1e-12 if d == 400 else 0.03)
        assert ("first trial" in notes) == (d == 400)
        assert "Escape from the plateau" in notes

    escape = tree["escape"].dataset.sel(d=3600).squeeze()
    assert escape.escape_t_low < escape.escape_t < escape.escape_t_high
    assert escape.escape_t == pytest.approx(escape.predicted_escape_t.item(), rel=0.05)
    text = repr(sgdsweep.findings(tree))
    assert "Escape from the plateau" in text
    assert "itself random" in text
