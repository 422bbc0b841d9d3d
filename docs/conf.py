"""The Sphinx configuration of the manual. `make docs` builds it into build/docs."""

import re
from pathlib import Path

from docutils import nodes
from math_core import LatexToMathML

import sgdsweep

project = "sgdsweep"
release = sgdsweep.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 4
default_role = "literal"  # docstrings write code between single backticks, as Markdown does
smartquotes = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True

html_title = f"{project} {release}"
html_theme = "furo"
html_math_renderer = "mathml"
html_show_copyright = False
html_show_sourcelink = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]

# In running text, "λ_max" and "A_k" have a subscript, and "i^−α" and "k^(1 − α)" a superscript.
SCRIPT = re.compile(
    r"(?<![A-Za-z]{2})(?<=\w)_(?P<subscript>max|min|[A-Za-z](?:,i)?)(?![A-Za-z_])"
    r"|\^(?:\((?P<group>(?:[^()]|\([^()]*\))*)\)|(?P<superscript>−?(?:\([^()]*\)|\d+\.\d+|[¼½]|\w+)))"
)


def render_formula(translator, node):
    """Write a formula as MathML, which browsers display without a script or a network."""
    is_block = isinstance(node, nodes.math_block)
    mathml = LatexToMathML().convert_with_local_state(node.astext(), displaystyle=is_block)
    translator.body.append(f'<div class="formula">{mathml}</div>' if is_block else mathml)
    raise nodes.SkipNode


def render_scripts(app, doctree):
    """Typeset the subscripts and superscripts of the formulas that are written as plain text."""
    for text in list(doctree.findall(nodes.Text)):
        if not isinstance(text.parent, nodes.paragraph | nodes.strong):
            continue
        parts, end = [], 0
        for match in SCRIPT.finditer(text):
            node_class = nodes.subscript if match["subscript"] else nodes.superscript
            parts += [
                nodes.Text(text[end : match.start()]),
                node_class(text=match[match.lastgroup]),
            ]
            end = match.end()
        if parts:
            text.parent.replace(text, [*parts, nodes.Text(text[end:])])


def list_reductions(app, page_name, source):
    """Document each reduction by its function, which autodoc cannot find in the object."""
    if page_name == "api":
        directives = "".join(
            f"\n.. autofunction:: sgdsweep.reduce.{name}\n" for name in sgdsweep.reduce.__all__
        )
        module = ".. automodule:: sgdsweep.reduce\n"
        source[0] = source[0].replace(module, module + directives)


def include_root_page(app, page_name, source):
    """Replace the stub of README.md or CHANGELOG.md by that file, with its links adjusted."""
    if name := {"index": "README.md", "changelog": "CHANGELOG.md"}.get(page_name):
        text = (Path(app.srcdir).parent / name).read_text("utf-8")
        text = text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
        source[0] = text.replace("](sweeps/", "](../sweeps/") + source[0].partition("\n")[2]


def setup(app):
    app.add_html_math_renderer("mathml", (render_formula, None), (render_formula, None))
    app.connect("source-read", include_root_page)
    app.connect("source-read", list_reductions)
    app.connect("doctree-read", render_scripts)
