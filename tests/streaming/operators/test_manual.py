"""The manual lists exactly the operators whose examples `test_catalogue.py` runs."""

import re
from pathlib import Path

import pytest

from tests.streaming.operators.catalogue import DISTRIBUTED, FALLS_BACK

MANUAL = Path(__file__).parents[3] / "docs" / "reference" / "operators.md"


@pytest.mark.parametrize(
    ("heading", "catalogue"), [("Distributed", DISTRIBUTED), ("Falls back", FALLS_BACK)]
)
def test_the_manual_lists_what_is_tested(heading, catalogue):
    section = MANUAL.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    listed = [name for cell in first_cells for name in re.findall("`(.*?)`", cell)]
    assert sorted(listed) == sorted(catalogue)
