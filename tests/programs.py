"""The Python in the manual. `python -m tests.programs FILE` records it for a release."""

import json
import re
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
DOCSTRINGS = "docstrings"


def blocks(text, language="python"):
    return [textwrap.dedent(x) for x in re.findall(rf"```{language}\n(.*?) *```", text, re.DOTALL)]


def programs(root=ROOT):
    """The blocks of each page, which run as one program, and those of all the docstrings."""
    pages = [root / "README.md", *sorted(root.glob("docs/**/*.md"))]
    found = {x.relative_to(root).as_posix(): blocks(x.read_text("utf-8")) for x in pages}
    start = "import jax\nimport lmtheory as lt\njax.config.update('jax_enable_x64', True)\n"
    sources = (path.read_text("utf-8") for path in sorted(root.glob("lmtheory/**/*.py")))
    found[DOCSTRINGS] = [start, *(x for text in sources for x in blocks(text))]
    return {name: each for name, each in found.items() if each}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(programs(), indent=1) + "\n", "utf-8")
