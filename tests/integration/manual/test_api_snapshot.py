"""The public names, signatures and flags. After a change that is meant, write the snapshot anew:

python -m tests.integration.manual.test_api_snapshot > tests/integration/manual/api.txt

A change that can break a program also needs its upgrade step in CHANGELOG.md.
"""

import argparse
import inspect
from pathlib import Path
from types import SimpleNamespace

import polars as pl

import polars_spmd
import polars_spmd.testing
from polars_spmd.engine.cli import _parser
from polars_spmd.testing import plugin


def signature_of(function):
    """Without annotations, whose spelling depends on the version of Python."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return inspect.Signature(bare)


def names_of(module):
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if not inspect.isclass(value):
            yield f"{path}{signature_of(value)}"
        elif issubclass(value, BaseException):
            yield f"{path}: {value.__base__.__name__}"
        else:
            yield f"{path}{signature_of(value)}"
            yield from members_of(path, value)


def members_of(path, kind):
    for name, member in inspect.getmembers(kind):
        if name[0] != "_" and not hasattr(pl.Engine, name) and not hasattr(tuple, name):
            yield f"{path}.{name}{signature_of(member) if callable(member) else ''}"


def flags_of(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags_of(command)
        else:
            name = " ".join(action.option_strings) or action.metavar
            yield f"{parser.prog} {name} (nargs={action.nargs}, default={action.default})"


def plugin_names():
    markers = []
    plugin.pytest_configure(SimpleNamespace(addinivalue_line=lambda _, line: markers.append(line)))
    options = [f"pytest marker {line.partition(':')[0]}" for line in markers]
    fixtures = [name for name, each in vars(plugin).items() if "Fixture" in type(each).__name__]
    return [*options, *(f"pytest fixture {name}" for name in fixtures if name[0] != "_")]


def snapshot():
    names = [*names_of(polars_spmd), *names_of(polars_spmd.testing)]
    return [*names, *flags_of(_parser()), *plugin_names()]


def test_the_public_interface_has_not_changed_by_accident():
    assert snapshot() == Path(__file__).with_name("api.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*snapshot(), sep="\n")
