"""Run the tutorials, and renew the outputs and pictures that they show: `make figures`.

A `text` block that directly follows a `python` block holds what that code prints. Each PNG file
that a tutorial writes is copied to docs/images, with the prefix "tutorial_".
"""

import contextlib
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parent
STEP = re.compile(r"(```python\n(.*?)```\n)(?:\n```text\n.*?```\n)?", re.S)


def run_tutorial(page: Path) -> None:
    """Run the Python blocks of `page` in order, in the working directory, and rewrite `page`."""
    namespace = {}

    def run_step(match: re.Match[str]) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as stream:
            exec(match[2], namespace)
        output = re.sub(r"(?m) +$", "", stream.getvalue())
        return match[1] + (f"\n```text\n{output}```\n" if output else "")

    page.write_text(STEP.sub(run_step, page.read_text("utf-8")), "utf-8")
    for picture in Path().glob("*.png"):
        shutil.copy(picture, DOCS / f"images/tutorial_{picture.name}")


if __name__ == "__main__":
    pages = [Path(name).resolve() for name in sys.argv[1:]] or sorted(DOCS.glob("tutorial*.md"))
    for page in pages:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            run_tutorial(page)
