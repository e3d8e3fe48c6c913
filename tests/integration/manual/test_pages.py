import re

import pytest

import polars_spmd
import polars_spmd.testing
from tests.integration.manual.pages import DOCS, PAGES, name_of
from tests.support.mpi_launch import PROJECT

FOLDERS = ("polars_spmd", "tests", "benchmarks", "examples", "tools", "requirements", "docs")
# The reader's files, a folder of a commit, and two functions of Polars.
NOT_IN_THE_PROJECT = {
    "job.py",
    "plain.py",
    "test_shop.py",
    "sales/",
    "records/",
    "pl.sql",
    "lf.sql",
}


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def paths_cited_by(page):
    text = re.sub(r"\]\([^)]*\)", "]", page.read_text())
    start = r"(?<![\w./=*-])"
    files = re.findall(rf"{start}(?:\w+/)*\w+\.(?:py|sql|txt|toml|sh|svg)\b", text)
    folders = re.findall(rf"{start}(?:\w+/)+(?=[`\s])", text)
    test_folders = re.findall(rf"{start}tests(?:/\w+)+(?=[`\s])", text)
    return {*files, *folders, *(f"{each}/" for each in test_folders)} - NOT_IN_THE_PROJECT


@pytest.fixture(scope="module")
def project_paths():
    files = [*PROJECT.glob("*.*"), *(f for each in FOLDERS for f in (PROJECT / each).rglob("*.*"))]
    files = [file.relative_to(PROJECT) for file in files if file.suffix != ".pyc"]
    return {f"/{file}" for file in files} | {f"/{up}/" for file in files for up in file.parents}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_cited_paths_and_modules_exist(page, project_paths):
    """A page may leave off the start of a path, as in `scans/text.py`."""

    def exists(cited):
        return any(path.endswith(f"/{cited}") for path in project_paths)

    assert [cited for cited in sorted(paths_cited_by(page)) if not exists(cited)] == []
    for module in re.findall(r"-m ((?:tests|benchmarks|tools)\.[\w.]+)", page.read_text()):
        path = module.replace(".", "/")
        assert exists(f"{path}.py") or exists(f"{path}/__main__.py"), module


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    text = readme.read_text()
    assert [page.name for page in pages if f"({page.relative_to(readme.parent)}" not in text] == []


def test_the_api_page_has_every_public_name():
    names = [*polars_spmd.__all__, *polars_spmd.testing.__all__]
    names += [f"comm.{name}" for name in vars(polars_spmd.Communicator) if name[0] != "_"]
    text = (DOCS / "reference" / "api.md").read_text()
    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []
