"""Findings as HTML, for notebooks and the overview page. All text from a store is escaped."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from typing import Any

from sgdsweep.results.answer import Answer
from sgdsweep.results.caveats import Finding

# Maps a text, a group and a cell's labels to the HTML of a link to the plot of that cell.
type LinkRenderer = Callable[[str, str, Mapping[str, Any]], str]


def escape_lines(text: str) -> str:
    return escape(text).replace("\n", "<br>")


def render_list(items: Iterable[str], css_class: str = "notes") -> str:
    """Return a list of `items`, which are HTML already."""
    return f'<ul class="{css_class}">{"".join(f"<li>{item}</li>" for item in items)}</ul>'


def render_table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Return a table with `headings` of text, and `rows` whose cells are HTML already."""
    head = "".join(f"<th>{escape_lines(heading)}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scrolled"><table class="numbers"><tr>{head}</tr>{body}</table></div>'


def render_answers(
    answers: Sequence[Answer], remarks: Sequence[Finding], render_link: LinkRenderer | None = None
) -> str:
    """Return `answers` and `remarks`, with links to their plots if `render_link` is given."""
    parts = []
    for answer in answers:
        rows = [list(map(escape_lines, answer.list_texts(row))) for row in answer.rows]
        for cells, row in zip(rows, answer.rows, strict=True):
            cells += [render_link("plot", answer.group, row.cell)] if render_link else []
        table = render_table(answer.columns + [""] * bool(render_link), rows)
        notes = render_list(map(escape, answer.notes))
        parts.append(f"<h3>{escape(answer.heading)}</h3>{table}{notes}")
    items = (render_link(*each) if render_link else escape(each.text) for each in remarks)
    parts.append(render_list(items, "findings"))
    # Jupyter would typeset the text between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
