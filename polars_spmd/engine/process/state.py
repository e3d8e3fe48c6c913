"""The driver's variables, import path and logging levels, which workers take on for a query."""

import decimal
import importlib
import locale
import logging
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from polars_spmd.engine.process.variables import is_followed


class LoggerState(NamedTuple):
    """What decides whether a logger's records are made, and where they go."""

    level: int
    is_disabled: bool
    propagates: bool
    has_handlers: bool


_DEFAULT = LoggerState(logging.NOTSET, False, True, False)

# On a worker: the driver's loggers that differ from the default. The root's name is empty.
drivers_loggers: dict[str, LoggerState] = {}
# The variables that have come from the driver, and so are removed when it removes them.
_followed: set[str] = set()


@dataclass(frozen=True)
class ProcessState:
    """Calling it on a worker adopts it. As in one process, running queries see that too."""

    variables: dict[str, str]
    import_path: list[str]
    arguments: list[str]
    locale: str
    recursion_limit: int
    # The context that new threads get, such as those on which Polars calls UDFs.
    decimals: decimal.Context
    loggers: dict[str, LoggerState]
    logging_disabled_up_to: int

    @classmethod
    def current(cls, *, is_local: bool) -> "ProcessState":
        manager = logging.root.manager
        loggers = {"": logging.root, **manager.loggerDict.copy()}
        states = {
            name: LoggerState(each.level, each.disabled, each.propagate, bool(each.handlers))
            for name, each in loggers.items()
            if isinstance(each, logging.Logger)
        }
        return cls(
            {k: v for k, v in os.environ.copy().items() if is_followed(k, is_local=is_local)},
            [os.fspath(each) for each in sys.path],
            list(sys.argv),
            locale.setlocale(locale.LC_ALL),
            sys.getrecursionlimit(),
            decimal.DefaultContext.copy(),
            {name: each for name, each in states.items() if each != _DEFAULT},
            manager.disable,
        )

    def __call__(self) -> None:
        self._adopt_variables()
        if sys.path != self.import_path:
            sys.path[:] = self.import_path
        importlib.invalidate_caches()  # The driver may have written a module since.
        sys.argv[:] = self.arguments
        if locale.setlocale(locale.LC_ALL) != self.locale:
            with suppress(locale.Error):  # This host lacks it.
                locale.setlocale(locale.LC_ALL, self.locale)
        sys.setrecursionlimit(max(self.recursion_limit, sys.getrecursionlimit()))
        for name in ("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "traps"):
            setattr(decimal.DefaultContext, name, getattr(self.decimals, name))
        self._adopt_loggers()

    def _adopt_variables(self) -> None:
        removed = _followed - self.variables.keys()
        changed = dict(self.variables.items() - os.environ.copy().items())
        for name in removed:
            os.environ.pop(name, None)
        os.environ.update(changed)
        _followed.clear()
        _followed.update(self.variables)
        if removed or changed:
            pl.Config.reload_env_vars()

    def _adopt_loggers(self) -> None:
        if logging.root.manager.disable != self.logging_disabled_up_to:
            logging.disable(self.logging_disabled_up_to)
        for name in drivers_loggers.keys() | self.loggers.keys():
            state = self.loggers.get(name, _DEFAULT)
            if drivers_loggers.get(name, _DEFAULT) != state:
                logger, drivers_loggers[name] = logging.getLogger(name), state
                logger.setLevel(state.level)
                logger.disabled, logger.propagate = state.is_disabled, state.propagates


def follow_inherited_variables(*, is_local: bool) -> None:
    """On a new worker, since the driver may remove one before its first query."""
    _followed.update(name for name in os.environ if is_followed(name, is_local=is_local))
