"""Figures of sgdsweep stores, for notebooks, files and the browser.

Each view takes a store (a path, or what `sgdsweep.open` returned) and returns a HoloViews object.
Keywords select a value along a dimension or set an option. A list of values, or `overlay`, names
the dimension to draw in colours: `risk(tree, d=[64, 256], gamma=1.0, log_y=False)`.
"""

from sgdsweep_dashboards.views import VIEWS
lazy from sgdsweep_dashboards.images import draw_panel, export

globals().update(VIEWS)
__all__ = ["draw_panel", "export"]
__all__ += list(VIEWS)
