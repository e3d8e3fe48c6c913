from tests.support.mpi_launch import PROJECT

PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted((PROJECT / "docs").glob("*.md"))]


def page_named(name):
    return PROJECT / "docs" / name
