"""Finds what a function and the user's helpers do with the variables that they capture."""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from polars_spmd.streaming.udfs import state
from polars_spmd.streaming.udfs.bytecode import NOTHING, Origins, interpret
from polars_spmd.streaming.udfs.packages import is_in_library
from polars_spmd.streaming.udfs.rank_local import is_rank_local
from polars_spmd.streaming.udfs.variables import (
    UNKNOWN,
    Variable,
    captured_variables,
    global_variable,
)

# Stands for every set that the code makes.
NEW_SET = Variable(("set", "set"), "a set", frozenset(), is_hidden=True)

_SHOW_ORDER = ("enumerate", "filter", "iter", "join", "list", "map", "next", "str", "tuple", "zip")
_HIDE_ORDER = ("all", "any", "frozenset", "len", "max", "min", "set", "sorted", "sum")
_VIEWS = ("items", "keys", "values")
_LOOKUPS = ("get", "pop", "setdefault", "__getitem__")
_SET_METHODS = ("copy", "difference", "intersection", "symmetric_difference", "union")
# Among the origins of a method that takes its argument's members in order, as `str.join` does.
_JOIN = "join"


@dataclass(frozen=True)
class Derived:
    """A value that was computed from the variable. A bare `Variable` is that very object."""

    variable: Variable
    # Whether it depends on the order in which a set or a dictionary gives its members.
    from_order: bool = False


class _Local(NamedTuple):
    frame: "_Frame"
    name: str


class Dataflow:
    """The order of statements and the place of a call are ignored, so it errs towards more."""

    def __init__(self) -> None:
        self.frames: dict[tuple[int, int], _Frame] = {}
        self.used: dict[Variable, None] = {}
        self.changed: dict[Variable, None] = {}
        # What decides a result or a branch, or is handed to code that is not followed.
        self._acted_on: set[Hashable] = set()
        self._returned: set[Hashable] = set()
        # By changed variable, what is put into it.
        self._stored: dict[Variable, set[Hashable]] = defaultdict(set)
        self._facts = 0

    def add_udf(self, udf: Variable) -> None:
        self._returned |= self.call(frozenset([udf]), [], by_position=True)

    def solve(self) -> None:
        known = -1
        while known != self._facts:
            known = self._facts
            for frame in list(self.frames.values()):
                interpret(frame.code, frame)

    def read(self) -> list[Variable]:
        """All that can have an effect, other than on a variable that nothing reads."""
        found = dict.fromkeys(_variables(self._acted_on | self._all_returned()))
        stored = dict(self._stored)
        while ready := [each for each in stored if any(map(each.overlaps, found))]:
            for each in ready:
                found |= dict.fromkeys(_variables(stored.pop(each)))
        return list(found)

    def returned(self) -> list[Variable]:
        return list(_variables(self._all_returned()))

    def returned_in_order(self) -> list[Variable]:
        derived = (each for each in self._all_returned() if isinstance(each, Derived))
        return [each.variable for each in derived if each.from_order]

    def _all_returned(self) -> set[Hashable]:
        frames = [each for each in self._returned if isinstance(each, _Frame)]
        return self._returned.union(*(frame.returned for frame in frames))

    def learn(self, known: set[Hashable], origins: Iterable[Hashable]) -> None:
        self._facts -= len(known)
        known.update(origins)
        self._facts += len(known)

    def frame(self, function: FunctionType, code: CodeType, outer: "_Frame | None") -> "_Frame":
        key = id(function), id(code)
        if key not in self.frames:
            self._facts += 1
            self.frames[key] = _Frame(self, function, code, outer)
        return self.frames[key]

    def use(self, origins: Origins) -> list[Variable]:
        aliases = _aliases(origins)
        for each in aliases:
            if each not in self.used:
                self.used[each] = None
                self._facts += 1
                if state.any_use_changes(each.value):
                    self.change(each, NOTHING)
                    self._acted_on.add(each)
        return aliases

    def change(self, variable: Variable, value: Origins) -> None:
        if NEW_SET.path[-1] not in variable.path:
            self.changed[variable] = None
            self._stored[variable] |= self.compute(value)

    def act_on(self, value: Origins) -> None:
        self._acted_on |= self.compute(value)

    def compute(self, operands: Origins) -> Origins:
        derived = (each for each in operands if isinstance(each, Derived))
        frames = (self.compute(f.result) for f in operands if isinstance(f, _Frame))
        return frozenset([*map(Derived, self.use(operands)), *derived]).union(*frames)

    def in_order(self, iterable: Origins) -> Origins:
        unordered = (v for v in _aliases(iterable) if isinstance(v.value, set | frozenset | dict))
        return self.compute(iterable) | {Derived(each, from_order=True) for each in unordered}

    def call(self, callee: Origins, arguments: Sequence[Origins], by_position: bool) -> Origins:
        targets = _aliases(callee)
        frames = [each for each in callee if isinstance(each, _Frame)]
        results = [self._call(each, arguments, by_position) for each in targets]
        results += [each.bind(arguments, by_position) for each in frames]
        if not results:  # A method of a local object, which may keep its arguments.
            every = NOTHING.union(*arguments)
            self.act_on(every)
            results.append(self.in_order(every) if _JOIN in callee else self.compute(every))
            for each in callee:
                if isinstance(each, _Local):
                    each.frame.store(each.name, self.compute(every))
        return frozenset(each for each in callee if isinstance(each, Derived)).union(*results)

    def _call(self, callee: Variable, arguments: Sequence[Origins], by_position: bool) -> Origins:
        target, every = callee.value, NOTHING.union(*arguments)
        if is_rank_local(target):
            return self.compute(every)
        if isinstance(target, functools.partial):
            return self._call_partial(callee, arguments, by_position)
        if isinstance(target, FunctionType) and not is_in_library(target):
            self.use(frozenset([callee]))
            return self.frame(target, target.__code__, None).bind(arguments, by_position)
        if isinstance(target, type) and not is_in_library(target):
            self._call_methods(target)
        elif (receiver := _receiver(callee)) is not None:
            method = target.__func__ if inspect.ismethod(target) else None
            if isinstance(method, FunctionType) and not is_in_library(method):
                frame = self.frame(method, method.__code__, None)
                return frame.bind([frozenset([receiver]), *arguments], by_position)
            name = getattr(target, "__name__", callee.name.rpartition(".")[2])
            return self._call_method(receiver, name, every)
        elif not inspect.isroutine(target) and inspect.ismethod(
            (call := callee.attribute("__call__")).value
        ):
            self.use(frozenset([callee]))
            return self._call(call, arguments, by_position)
        return self._call_library(callee, arguments)

    def _call_partial(
        self, callee: Variable, arguments: Sequence[Origins], by_position: bool
    ) -> Origins:
        def part(name: str, value: Any) -> Origins:
            return frozenset([Variable.in_slot((id(callee.value), name), name, value)])

        function, given = callee.value.func, callee.value.args
        code = getattr(function, "__code__", None)
        names = code.co_varnames[inspect.ismethod(function) : code.co_argcount] if code else ()
        names += tuple(f"argument {number + 1}" for number in range(len(names), len(given)))
        bound = [*map(part, names, given), *arguments]
        keywords = {name: part(name, value) for name, value in callee.value.keywords.items()}
        if isinstance(function, FunctionType) and not is_in_library(function):
            frame = self.frame(function, function.__code__, None)
            for name, value in keywords.items():
                frame.store(name if name in function.__code__.co_varnames else frame.last, value)
            keywords = {}
        bound += keywords.values()
        return self.call(part(callee.name, function), bound, by_position and not keywords)

    def _call_methods(self, kind: type) -> None:
        """Any of them may be called on the new object."""
        for base in (each for each in kind.__mro__ if not is_in_library(each)):
            for member in vars(base).values():
                if isinstance(member, FunctionType) and not is_in_library(member):
                    self.frame(member, member.__code__, None)

    def _call_method(self, receiver: Variable, name: str, arguments: Origins) -> Origins:
        itself = frozenset([receiver])
        if state.method_changes(receiver.value, name):
            self.change(receiver, arguments)
            if name in state.WRITES:
                return NOTHING
        elif not state.is_container(receiver.value):
            self.act_on(arguments)
        is_set = isinstance(receiver.value, set | frozenset)
        if name in _VIEWS and isinstance(receiver.value, dict):
            return itself
        result = self.in_order(arguments) if name in _SHOW_ORDER else self.compute(arguments)
        if is_set and name in ("pop", *_SET_METHODS):
            return result | (
                self.in_order(itself) if name == "pop" else {Derived(receiver), NEW_SET}
            )
        self.use(itself)
        return result | {receiver.element() if name in _LOOKUPS else Derived(receiver)}

    def _call_library(self, callee: Variable, arguments: Sequence[Origins]) -> Origins:
        function, every = callee.value, NOTHING.union(*arguments)
        if arguments and state.changes_first_argument(function):
            for each in _aliases(arguments[0]):
                self.change(each, every)
        result = self.compute(every | {callee})
        if getattr(function, "__module__", None) != "builtins":
            self.act_on(every)
        elif function.__name__ in _SHOW_ORDER:
            result |= self.in_order(every)
        elif function.__name__ in _HIDE_ORDER:
            result = _without_order(result) | ({NEW_SET} if function in (set, frozenset) else set())
        return result


class _Frame:
    """The variables of one function, or of a function or comprehension inside it."""

    def __init__(
        self, flow: Dataflow, function: FunctionType, code: CodeType, outer: "_Frame | None"
    ) -> None:
        self._flow, self._outer = flow, outer
        self.function, self.code = function, code
        self.returned: set[Hashable] = set()
        self._locals: dict[str, set[Hashable]] = defaultdict(set)
        self._captured = {} if outer else {each.name: each for each in captured_variables(function)}
        for name, variable in self._captured.items():
            self._locals[name].add(variable)
        starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(
            code.co_flags & inspect.CO_VARKEYWORDS
        )
        self._parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
        self.last = self._parameters[-1] if self._parameters else ""
        self.compute, self.act_on = flow.compute, flow.act_on
        self.call = flow.call

    @property
    def result(self) -> Origins:
        return frozenset(each for each in self.returned if not isinstance(each, _Frame))

    def bind(self, arguments: Sequence[Origins], by_position: bool) -> Origins:
        is_exact = by_position and len(arguments) <= self.code.co_argcount
        values = arguments if is_exact else [NOTHING.union(*arguments)] * len(self._parameters)
        for name, value in zip(self._parameters, values, strict=False):
            self.store(name, value)
        return self.result | {self}

    def _owner(self, name: str) -> "_Frame":
        is_free = self._outer is not None and name in self.code.co_freevars
        return self._outer._owner(name) if self._outer and is_free else self

    def load(self, name: str) -> Origins:
        owner = self._owner(name)
        return frozenset([*owner._locals[name], _Local(owner, name)])

    def store(self, name: str, value: Origins) -> None:
        owner = self._owner(name)
        if owner._outer is None and name in owner.code.co_freevars:
            self._flow.change(owner._captured[name].slot, value)
        else:
            self._flow.learn(owner._locals[name], value)

    def load_global(self, name: str) -> Origins:
        return frozenset([global_variable(self.function, name)])

    def store_global(self, name: str, value: Origins) -> None:
        self._flow.change(global_variable(self.function, name).slot, value)

    def load_code(self, code: CodeType) -> Origins:
        return frozenset([self._flow.frame(self.function, code, self)])

    def load_module(self, name: str) -> Origins:
        """Only one of Python's own, since whether another is loaded yet may differ by rank."""
        module = sys.modules.get(name) if name in sys.stdlib_module_names else None
        return frozenset([Variable.in_slot(name, name, module)]) if module else NOTHING

    def attribute(self, owner: Origins, name: str) -> Origins:
        found = {each.attribute(name) for each in _aliases(owner)}
        result = frozenset(each for each in owner if not isinstance(each, Variable)) | found
        result |= {_JOIN} if name in ("extend", "join") else NOTHING
        getters = [each for each in found if each.parent and _is_property(each.parent.value, name)]
        return result | (self.call(frozenset(getters), [], True) if getters else NOTHING)

    def store_attribute(self, owner: Origins, name: str, value: Origins) -> None:
        for each in _aliases(owner):
            self._flow.change(each.attribute(name).slot, value)
        self._fill_locals(owner, value)

    def item(self, owner: Origins, key: Origins) -> Origins:
        for each in (aliases := self._flow.use(owner)):
            if state.lookup_changes(each.value):
                self._flow.change(each, key)
        others = frozenset(each for each in owner if not isinstance(each, Variable))
        return others | self.compute(key) | {each.element() for each in aliases}

    def store_item(self, owner: Origins, value: Origins) -> None:
        for each in _aliases(owner):
            self._flow.change(each, value)
        self._fill_locals(owner, value)

    def _fill_locals(self, owner: Origins, value: Origins) -> None:
        if not _aliases(owner):
            self.act_on(value)
            for each in owner:
                if isinstance(each, _Local):
                    each.frame.store(each.name, self.compute(value))

    def iterate(self, iterable: Origins) -> Origins:
        elements = {each.element() for each in _aliases(iterable) if each != NEW_SET}
        return self._flow.in_order(iterable) | elements

    def operate(self, left: Origins, right: Origins, in_place: bool) -> Origins:
        for each in _aliases(left) if in_place else ():
            if state.is_container(each.value):
                self._flow.change(each, right)
        is_set = any(isinstance(each.value, set | frozenset) for each in _aliases(left | right))
        return self.compute(left | right) | ({NEW_SET} if is_set else NOTHING)

    def make_set(self, members: Origins) -> Origins:
        return self.compute(members) | {NEW_SET}

    def give_back(self, value: Origins) -> None:
        self._flow.use(value)
        self._flow.learn(self.returned, (each for each in value if not isinstance(each, _Local)))


def _aliases(origins: Iterable[Hashable]) -> list[Variable]:
    return [each for each in origins if isinstance(each, Variable)]


def _variables(origins: Iterable[Hashable]) -> Iterator[Variable]:
    for each in origins:
        if isinstance(each, Variable | Derived):
            yield each if isinstance(each, Variable) else each.variable


def _without_order(origins: Origins) -> Origins:
    return frozenset(map(Derived, _variables(origins)))


def _is_property(owner: Any, name: str) -> bool:
    return isinstance(getattr(type(owner), name, None), property | functools.cached_property)


def _receiver(callee: Variable) -> Variable | None:
    """The object whose method this is."""
    if callee.value is UNKNOWN:
        return callee.parent if callee.parent and callee.name != callee.parent.name else None
    owner = getattr(callee.value, "__self__", None) if inspect.isroutine(callee.value) else None
    if owner is None or isinstance(owner, ModuleType):
        return None
    if callee.parent and callee.parent.value is owner:
        return callee.parent
    name = "self" if inspect.ismethod(callee.value) and callee.parent is None else callee.name
    return Variable.in_slot((id(owner), "self"), name, owner)
