"""The source says what each thing is, and a name means one thing."""

import ast
from collections import defaultdict

from tests.support.mpi_launch import PROJECT

MODULES = {
    str(path.relative_to(PROJECT)): ast.parse(path.read_text())
    for path in (PROJECT / "polars_spmd").rglob("*.py")
}


def type_names(module):
    yield from (node.name for node in ast.walk(module) if isinstance(node, ast.ClassDef))
    for node in module.body:
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            name = target.id.lstrip("_")
            if name[:1].isupper() and not name.isupper():
                yield name


def test_no_class_or_type_alias_has_the_name_of_another():
    places = defaultdict(list)
    for path, module in MODULES.items():
        for name in type_names(module):
            places[name.lstrip("_")].append(path)
    assert len(places) > 300
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_every_module_and_public_class_has_a_docstring():
    bare = [
        (path, getattr(node, "name", "the module"))
        for path, module in MODULES.items()
        for node in (module, *module.body)
        if node is module or (isinstance(node, ast.ClassDef) and not node.name.startswith("_"))
        if not ast.get_docstring(node)
    ]
    assert bare == []
