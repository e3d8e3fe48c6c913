import re

import pytest

import polars_spmd
import polars_spmd.testing
from tests.integration.manual.pages import PAGES, page_named


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    text = readme.read_text()
    assert [page.name for page in pages if f"({page.relative_to(readme.parent)}" not in text] == []


def test_the_api_page_has_every_public_name():
    names = [*polars_spmd.__all__, *polars_spmd.testing.__all__]
    names += [f"comm.{name}" for name in vars(polars_spmd.Communicator) if name[0] != "_"]
    text = page_named("api.md").read_text()
    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []
