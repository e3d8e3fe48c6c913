"""Tells the user's own code from that of Python and of other people's packages."""

import functools
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any, TypeGuard

import polars as pl

_INSTALLED = tuple(
    folder + os.sep
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)
_OURS = ("polars", "polars_spmd")


def is_in_library(value: FunctionType | type | ModuleType) -> bool:
    """An installed package that imports Polars counts as the user's: programs get installed too."""
    if isinstance(value, FunctionType):  # Its `__module__` may be that of a function it wraps.
        variables, file = value.__globals__, value.__code__.co_filename
    else:
        module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
        variables = getattr(module, "__dict__", {})
        file = variables.get("__file__") or ""
    package = _package(variables)
    if package in _OURS or file.startswith("<frozen"):
        return True
    if not file.startswith(_INSTALLED):
        return not file and package in sys.stdlib_module_names
    return not _imports_polars(package, len(sys.modules))


def is_users_function(value: object) -> TypeGuard[FunctionType]:
    return isinstance(value, FunctionType) and not is_in_library(value)


def is_installed_file(path: str) -> bool:
    return path.startswith(_INSTALLED)


def is_installed(package: str) -> bool:
    """Without importing it."""
    spec = importlib.util.find_spec(package)
    if spec is None or package in _OURS:
        return True
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return any(each.startswith(_INSTALLED) for each in places)


@functools.lru_cache(256)
def _imports_polars(package: str, _modules_loaded: int) -> bool:
    if package in sys.stdlib_module_names:
        return False
    return any(
        value is pl or value is pl.col
        for variables in (vars(m) for m in sys.modules.copy().values() if type(m) is ModuleType)
        if _package(variables) == package
        for value in list(variables.values())
    )


def _package(variables: Mapping[str, Any]) -> str:
    """Of the module with these globals, also if it runs as `__main__`."""
    return str(variables.get("__package__") or variables.get("__name__")).partition(".")[0]
