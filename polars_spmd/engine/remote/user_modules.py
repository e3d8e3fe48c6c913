"""Finds the user's own modules, and the names and imports in the user's functions."""

import dis
import functools
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from numbers import Number
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

from polars_spmd.streaming.udfs.packages import is_in_library, is_installed_file

_OF_THE_IMPORT_SYSTEM = frozenset(
    f"__{each}__"
    for each in (
        "builtins",
        "cached",
        "file",
        "getattr",
        "loader",
        "name",
        "package",
        "path",
        "spec",
    )
) | {"__warningregistry__"}
# Values whose identity no code tests, or which pickling keeps in another way.
SIMPLE_VALUES = (
    *(str, bytes, Number, tuple, type(None), Enum, type, ModuleType),
    *(FunctionType, BuiltinFunctionType),
)


def is_users(module: ModuleType) -> bool:
    """Not the script, which cloudpickle sends by value itself."""
    name, variables = module.__name__, vars(module)
    if name == "__main__" or sys.modules.get(name) is not module:
        return False
    if file := variables.get("__file__"):
        return file.endswith(".py") and not is_in_library(module)
    folders = variables.get("__path__")
    return (
        folders is not None
        and not is_in_library(module)
        and not any(map(is_installed_file, folders))
    )


def is_installed(name: str) -> bool:
    return is_installed_file(getattr(sys.modules.get(name), "__file__", None) or "")


def globals_by_id() -> dict[int, tuple[str, str]]:
    """The module and name of each of the user's globals that holds a container or an instance."""
    found: dict[int, tuple[str, str]] = {}
    for name, module in sys.modules.copy().items():
        if type(module) is ModuleType and _is_own(name, vars(module).get("__file__")):
            for variable, value in vars(module).copy().items():
                if is_shown(variable) and not isinstance(value, SIMPLE_VALUES):
                    found.setdefault(id(value), (name, variable))
    return found


@functools.lru_cache(1 << 14)
def _is_own(name: str, _file: object) -> bool:
    module = sys.modules.get(name)
    return module is not None and not is_installed(name) and is_users(module)


def is_shown(name: str) -> bool:
    """Whether a mirror gets the global of this name from the driver."""
    return name not in _OF_THE_IMPORT_SYSTEM


def names_in(function: FunctionType) -> tuple[set[str], list[ModuleType]]:
    """Its names and texts, and the user's modules that it imports and the driver has loaded."""
    names, imports = set[str](), list[str]()
    for code in nested_code(function.__code__):
        names.update(code.co_names, (each for each in code.co_consts if isinstance(each, str)))
        imports += _imports(code, function.__globals__.get("__package__"))
    loaded = (sys.modules.get(name) for name in imports)
    return names, [each for each in loaded if isinstance(each, ModuleType) and is_users(each)]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(4096)
def _imports(code: CodeType, package: str | None) -> list[str]:
    """The names that its `import` statements give, some of which are modules."""
    names, instructions = [], [e for e in dis.get_instructions(code) if e.opname != "EXTENDED_ARG"]
    for at, each in enumerate(instructions):
        if each.opname == "IMPORT_NAME":
            level, members = instructions[at - 2].argval, instructions[at - 1].argval
            with suppress(ImportError):
                name = importlib.util.resolve_name("." * level + each.argval, package)
                names += [name, name.partition(".")[0], *(f"{name}.{m}" for m in members or ())]
    return names
