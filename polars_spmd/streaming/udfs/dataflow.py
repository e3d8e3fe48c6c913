"""Finds what a function and the user's helpers do with the variables that they capture."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from types import ModuleType
from typing import Any

from polars_spmd.streaming.udfs import state
from polars_spmd.streaming.udfs.bytecode import NOTHING, Keywords, Origins, interpret
from polars_spmd.streaming.udfs.frames import Frame, Local, Method, Super
from polars_spmd.streaming.udfs.origins import (
    NEW_SET,
    AnyAttribute,
    Chosen,
    Derived,
    Holder,
    Instance,
    Mark,
    Packed,
    aliases,
    classes_of,
    variables_in,
    without_order,
)
from polars_spmd.streaming.udfs.packages import is_in_library, is_users_function
from polars_spmd.streaming.udfs.rank_local import is_rank_local
from polars_spmd.streaming.udfs.variables import UNKNOWN, Variable

# About what a hundred entangled functions give, in a few seconds.
MAX_ORIGINS = 50_000

_SHOW_ORDER = (
    *("enumerate", "filter", "format", "iter", "join", "list", "map", "next", "repr", "str"),
    *("tuple", "zip"),
)
_HIDE_ORDER = (
    *("all", "any", "fmean", "frozenset", "fsum", "isin", "len", "max", "mean", "median", "min"),
    *("prod", "set", "sorted", "sum"),
)
_COPIES = (dict, enumerate, filter, iter, list, reversed, sorted, tuple, zip)
_HOLDERS = (dict, list, tuple)
_CACHED: Any = type(functools.cache(len))
_VIEWS = ("items", "keys", "values")
_LOOKUPS = ("get", "pop", "setdefault", "__getitem__")
_SET_METHODS = ("copy", "difference", "intersection", "symmetric_difference", "union")


class Dataflow:
    """A fixed-point analysis of which captured variables some UDFs read, change and return.

    The order of statements and the place of a call are ignored, so it errs towards more.
    """

    def __init__(self) -> None:
        self.frames: dict[tuple[int, int], Frame] = {}
        # With what each one returns.
        self.udfs: dict[Variable, set[Hashable]] = {}
        self.constructed: set[type] = set()
        self.used: dict[Variable, None] = {}
        # With what is put into each.
        self.changed: dict[Variable, set[Hashable]] = defaultdict(set)
        # What decides a result or a branch, or is handed to code that is not followed.
        self._acted_on: set[Hashable] = set()
        self.fields: dict[tuple[Instance, str], set[Hashable]] = defaultdict(set)
        self.items: dict[Packed, list[set[Hashable]]] = defaultdict(list)
        self._elements: dict[Variable, Origins] = {}
        self._origin_count = 0
        # What decides whether the current instruction runs, in its function and in the callers.
        self.conditions = NOTHING

    @property
    def gave_up(self) -> bool:
        return self._origin_count > MAX_ORIGINS

    def solve(self) -> None:
        known = -1
        while known != self._origin_count:
            known, self.conditions = self._origin_count, NOTHING
            for udf, returned in self.udfs.items():
                self.learn(returned, self.call(frozenset([udf]), [], ()))
            for frame in list(self.frames.values()):
                if not self.gave_up:
                    interpret(frame.code, frame)

    def read(self) -> list[Variable]:
        """All that can have an effect, other than on a variable that nothing reads."""
        found = dict.fromkeys(variables_in(self._acted_on | self._all_returned()))
        stored = dict(self.changed)
        while ready := [each for each in stored if any(map(each.overlaps, found))]:
            for each in ready:
                found |= dict.fromkeys(variables_in(stored.pop(each)))
        return list(found)

    def returned(self) -> list[Variable]:
        """What the results are computed from."""
        return list(variables_in(self._all_returned()))

    def deciding(self, udfs: Iterable[Variable]) -> list[Variable]:
        """What the results of these UDFs are computed from, or chosen by."""
        origins = self._all_returned(udfs)
        return [*variables_in(origins), *(e.variable for e in origins if isinstance(e, Chosen))]

    def returned_in_order(self) -> list[Variable]:
        derived = (each for each in self._all_returned() if isinstance(each, Derived))
        return [each.variable for each in derived if each.from_order]

    def _all_returned(self, udfs: Iterable[Variable] | None = None) -> set[Hashable]:
        own = {e for udf in (self.udfs if udfs is None else udfs) for e in self.udfs[udf]}
        returned = own.union(*(each.returned for each in own if isinstance(each, Frame)))
        return returned.union(self._contents(returned))

    def _contents(self, origins: Iterable[Hashable]) -> set[Hashable]:
        """All that the new objects among these hold."""
        seen = set[Instance]()
        found: set[Hashable] = {each for each in origins if isinstance(each, Instance)}
        while new := {each for each in found if isinstance(each, Instance)} - seen:
            seen |= new
            found.update(*(held for (owner, _), held in self.fields.items() if owner in new))
        return found - seen

    def elements(self, container: Variable) -> Origins:
        if container not in self._elements:
            self._elements[container] = frozenset(container.elements())
        return self._elements[container]

    def held(self, origins: Origins) -> Origins:
        """The elements of the holders among these."""
        holders = (each for each in origins if isinstance(each, Holder))
        return NOTHING.union(*(self.elements(each.variable) for each in holders))

    def learn(self, known: set[Hashable], origins: Iterable[Hashable]) -> None:
        self._origin_count -= len(known)
        known.update(origins)
        self._origin_count += len(known)

    def frame_of(self, function: Any, code: Any = None, outer: Frame | None = None) -> Frame:
        """Or that of `code`, which is defined inside it."""
        code = code or function.__code__
        key = id(function), id(code)
        if key not in self.frames:
            self._origin_count += 1
            self.frames[key] = Frame(self, function, code, outer)
        return self.frames[key]

    def use(self, origins: Origins) -> list[Variable]:
        found = aliases(origins)
        for each in found:
            if each not in self.used:
                self.used[each] = None
                self._origin_count += 1
                if state.any_use_changes(each.value):
                    self.change(each, NOTHING)
                    self._acted_on.add(each)
        return found

    def change(self, variable: Variable, value: Origins) -> None:
        if NEW_SET.path[-1] not in variable.path:
            self.changed[variable] |= self.compute(value)

    def act_on(self, value: Origins) -> None:
        self._acted_on |= self.compute(value)

    def compute(self, operands: Origins) -> Origins:
        results = (each.returned for each in operands if isinstance(each, Frame))
        operands = operands.union(*results)
        operands |= self._contents(operands)
        derived = (each for each in operands if isinstance(each, Derived | Chosen))
        return frozenset([*map(Derived, self.use(operands)), *derived])

    def in_order(self, iterable: Origins, kinds: Any = set | frozenset | dict) -> Origins:
        unordered = (each for each in aliases(iterable) if isinstance(each.value, kinds))
        return self.compute(iterable) | {Derived(each, from_order=True) for each in unordered}

    def call(self, callee: Origins, arguments: Sequence[Origins], names: Keywords) -> Origins:
        results: list[Origins] = []
        for each in callee:
            if isinstance(each, Variable):
                result = self._call(each, arguments, names)
                results.append(NOTHING if state.is_logging(each.value) else result)
            elif isinstance(each, Frame):
                results.append(each.bind(arguments, names))
            elif isinstance(each, Method):
                results.append(each.frame.bind([NOTHING, *arguments], names))
            elif isinstance(each, AnyAttribute):
                results += [self._call(e, arguments, names) for e in each.variable.methods()]
            elif isinstance(each, Super):
                results.append(frozenset([each]))
            elif isinstance(each, Instance) and is_users_function(call := each.kind.__call__):
                results.append(self.frame_of(call).bind([frozenset([each]), *arguments], names))
        if not results:
            results.append(self._call_on_local(callee, NOTHING.union(*arguments)))
        kept = (e for e in callee if isinstance(e, Derived | Chosen) or e is Mark.VIEW)
        return frozenset(kept).union(*results)

    def _call_on_local(self, callee: Origins, arguments: Origins) -> Origins:
        """A method of a local object, which may keep its arguments."""
        self.act_on(arguments)
        result = self.in_order(arguments) if Mark.SHOWS_ORDER in callee else self.compute(arguments)
        result = without_order(result) if Mark.HIDES_ORDER in callee else result
        for each in callee:
            if isinstance(each, Local):
                each.frame.fill(each.name, result)
                if Mark.SORTS in callee and not arguments:
                    each.frame.sorted_in_place.add(each.name)
        return result

    def _call(self, callee: Variable, arguments: Sequence[Origins], names: Keywords) -> Origins:
        target, every = callee.value, NOTHING.union(*arguments)
        if is_rank_local(target):
            return self.compute(every)
        if isinstance(target, functools.partial):
            return self._call_partial(callee, arguments, names)
        if is_users_function(target):
            self.use(frozenset([callee]))
            return self.frame_of(target).bind(arguments, names)
        if isinstance(target, _CACHED) and is_users_function(target.__wrapped__):
            # It keeps its results, so what is done to one lasts.
            kept = Variable((id(target), "cache"), f"{callee.name}()", UNKNOWN, is_hidden=True)
            kept = kept.part("()", kept.name, UNKNOWN)
            self.use(frozenset([callee]))
            return self.frame_of(target.__wrapped__).bind(arguments, names) | {kept}
        if isinstance(target, type) and not is_in_library(target):
            return self._construct(callee, arguments, names)
        if (receiver := _receiver(callee)) is not None:
            if inspect.ismethod(target) and is_users_function(target.__func__):
                itself = frozenset([receiver])
                return self.frame_of(target.__func__).bind([itself, *arguments], names)
            name = getattr(target, "__name__", callee.name.rpartition(".")[2])
            return self._call_method(receiver, name, every)
        call = None if inspect.isroutine(target) else callee.attribute("__call__")
        if call and inspect.ismethod(call.value):
            self.use(frozenset([callee]))
            return self._call(call, arguments, names)
        if target is functools.partial and arguments:
            return self.call(arguments[0], arguments[1:], names)
        return self._call_library(callee, arguments, names) | self._handed_on(target, every)

    def _handed_on(self, function: Any, arguments: Origins) -> Origins:
        """The objects themselves, that one of Python's functions gives back."""
        containers = (each for each in aliases(arguments) if isinstance(each.value, _HOLDERS))
        holders = frozenset(e for e in (*map(Holder, containers), *arguments) if type(e) is Holder)
        if any(function is each for each in _COPIES):
            return holders
        if any(function is each for each in (max, min, next)):
            return self.held(holders)
        if function is defaultdict and any(each.value is set for each in aliases(arguments)):
            return frozenset([Mark.HOLDS_SETS])
        if function is getattr:
            return frozenset(map(AnyAttribute, aliases(arguments)))
        if function is type:
            kinds = classes_of(arguments).values()
            return frozenset(Variable.of_class(each) for each in kinds if not is_in_library(each))
        return NOTHING

    def _call_partial(
        self, callee: Variable, arguments: Sequence[Origins], names: Keywords
    ) -> Origins:
        def part(name: str, value: Any) -> Origins:
            return frozenset([Variable.in_slot((id(callee.value), name), name, value)])

        function, given = callee.value.func, callee.value.args
        code = getattr(function, "__code__", None)
        labels = code.co_varnames[inspect.ismethod(function) : code.co_argcount] if code else ()
        labels += tuple(f"argument {number + 1}" for number in range(len(labels), len(given)))
        keywords = {k: v for k, v in callee.value.keywords.items() if k not in names}
        bound = [*map(part, labels, given), *arguments, *map(part, keywords, keywords.values())]
        return self.call(part(callee.name, function), bound, (*names, *keywords))

    def _construct(self, kind: Variable, arguments: Sequence[Origins], names: Keywords) -> Origins:
        """Any of its methods may be called on the new object, also by a library."""
        self.constructed.add(kind.value)
        instance = Instance(kind.value)
        itself, held = frozenset([instance]), self.compute(frozenset([kind]))
        for base in (each for each in kind.value.__mro__ if not is_in_library(each)):
            for name, member in vars(base).items():
                # A hash only places it in a set or a dictionary.
                if is_users_function(member) and name != "__hash__":
                    self.frame_of(member).bind([itself], ())
        initialiser = kind.value.__init__
        if is_users_function(initialiser):
            self.frame_of(initialiser).bind([itself, *arguments], names)
        # These keep their arguments in ways that are not followed.
        if not is_users_function(initialiser) or "__dataclass_builtins_object__" in (
            initialiser.__code__.co_freevars
        ):
            held |= self.compute(NOTHING.union(*arguments))
        return itself | held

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
        if is_set and name == "pop":
            return result | self.in_order(itself)
        if is_set and name in _SET_METHODS:
            return result | {Derived(receiver), NEW_SET}
        self.use(itself)
        return result | (self.elements(receiver) if name in _LOOKUPS else {Derived(receiver)})

    def _call_library(
        self, callee: Variable, arguments: Sequence[Origins], names: Keywords
    ) -> Origins:
        function, arguments = callee.value, list(arguments)
        written = arguments.pop(names.index("out") - len(names)) if "out" in names else ()
        every = NOTHING.union(*arguments)
        first = aliases(arguments[0]) if arguments else []
        changed = [each for each in first if state.changes_first_argument(function, each.value)]
        for each in (*changed, *aliases(written)):
            self.change(each, every)
        result, name = self.compute(every | {callee}), getattr(function, "__name__", "")
        is_builtin = getattr(function, "__module__", None) == "builtins"
        if not is_builtin:
            self.act_on(every)
        # With a key, equal members stay in their order.
        if name in _HIDE_ORDER and "key" not in names:
            return without_order(result) | ({NEW_SET} if name.endswith("set") else NOTHING)
        if not is_builtin:
            return result | self.in_order(every, set | frozenset)
        return result | self.in_order(every) if name in (*_SHOW_ORDER, *_HIDE_ORDER) else result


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
