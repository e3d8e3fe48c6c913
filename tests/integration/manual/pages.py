"""The manual's pages, and the programs that their Python blocks make up."""

import re
from dataclasses import dataclass

from tests.support.mpi_launch import PROJECT

DOCS = PROJECT / "docs"
PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


@dataclass
class Example:
    name: str
    source: str


def name_of(page):
    return str(page.relative_to(PROJECT)).removeprefix("docs/")


def examples_of(page):
    """A block that imports `polars_spmd` begins a program, and any other continues the last."""
    examples = []
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S):
        if not examples or re.search(r"^(import|from) polars_spmd\b", block, re.M):
            examples.append(Example(f"{name_of(page)}-{len(examples) + 1}", ""))
        examples[-1].source += block + "\n"
    return examples
