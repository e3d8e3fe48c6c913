"""What each instruction of one function does to the origins of its values."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from polars_spmd.streaming.udfs import state
from polars_spmd.streaming.udfs.bytecode import NOTHING, Keywords, Origins
from polars_spmd.streaming.udfs.origins import (
    MARKS,
    NEW_SET,
    Instance,
    Mark,
    aliases,
    without_order,
)
from polars_spmd.streaming.udfs.packages import is_users_function
from polars_spmd.streaming.udfs.variables import (
    UNKNOWN,
    Variable,
    captured_variables,
    global_variable,
    imported_module,
)

if TYPE_CHECKING:
    from polars_spmd.streaming.udfs.dataflow import Dataflow


class Local(NamedTuple):
    frame: "Frame"
    name: str


@dataclass(frozen=True)
class Method:
    """A function that has been given its `self`."""

    frame: "Frame"


@dataclass(frozen=True)
class Super:
    frame: "Frame"


class Frame:
    """The variables of one function, or of a function or comprehension inside it."""

    def __init__(
        self, flow: "Dataflow", function: FunctionType, code: CodeType, outer: "Frame | None"
    ) -> None:
        self._flow, self._outer = flow, outer
        self.function, self.code = function, code
        self.returned: set[Hashable] = set()
        self.sorted_in_place: set[str] = set()
        self._locals: dict[str, set[Hashable]] = defaultdict(set)
        self._captured = {} if outer else {each.name: each for each in captured_variables(function)}
        for name, variable in self._captured.items():
            self._locals[name].add(variable)
        starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(
            code.co_flags & inspect.CO_VARKEYWORDS
        )
        self._parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
        self.compute, self.act_on = flow.compute, flow.act_on
        self.call, self.in_order = flow.call, flow.in_order

    def bind(self, arguments: Sequence[Origins], names: Keywords) -> Origins:
        count = len(arguments) - len(names or ())
        if names is None or count > self.code.co_argcount or {*names} - {*self._parameters}:
            pairs = [(name, NOTHING.union(*arguments)) for name in self._parameters]
        else:
            pairs = [*zip((*self._parameters[:count], *names), arguments, strict=True)]
        for name, value in pairs:
            self.store(name, value)
        return frozenset(self.returned)

    def _owner(self, name: str) -> "Frame":
        is_free = self._outer is not None and name in self.code.co_freevars
        return self._outer._owner(name) if self._outer and is_free else self

    def load(self, name: str) -> Origins:
        owner = self._owner(name)
        value = frozenset([*owner._locals[name], Local(owner, name)])
        # The first pass has seen the uses before the sort.
        return without_order(value) if name in owner.sorted_in_place else value

    def store(self, name: str, value: Origins) -> None:
        owner = self._owner(name)
        if owner._outer is None and name in owner.code.co_freevars:
            self._flow.change(owner._captured[name].slot, value)
        else:
            self._flow.learn(owner._locals[name], value)

    def fill(self, name: str, value: Origins) -> None:
        """The object that the variable holds may now contain this."""
        self._flow.learn(self._locals[name], value)

    def load_global(self, name: str) -> Origins:
        variable = global_variable(self.function, name)
        return frozenset([Super(self) if variable.value is super else variable])

    def store_global(self, name: str, value: Origins) -> None:
        self._flow.change(global_variable(self.function, name).slot, value)

    def load_constant(self, value: object) -> Origins:
        if isinstance(value, CodeType):
            return frozenset([self._flow.frame(self.function, value, self)])
        return frozenset([Mark.NUMBER]) if isinstance(value, int | float) else NOTHING

    def load_module(self, name: str, members: Sequence[str] | None) -> Origins:
        module = imported_module(self.function, name, members)
        return frozenset([Variable.in_slot(name, name, module)]) if module else NOTHING

    def attribute(self, owner: Origins, name: str) -> Origins:
        result: set[Hashable] = {MARKS[name]} if name in MARKS else set()
        for each in owner:
            if isinstance(each, Variable):
                found = frozenset([each.attribute(name)])
                result |= self.call(found, [], ()) if _is_property(each.value, name) else found
            elif isinstance(each, Instance):
                result |= self._flow.fields[each, name]
                result |= self._inherited(each.kind.__mro__, name, owner)
            elif isinstance(each, Super):
                result |= each.frame._of_super(name)
            elif not isinstance(each, Mark):
                result.add(each)
        return without_order(frozenset(result)) if name == "get" else frozenset(result)

    def _of_super(self, name: str) -> Origins:
        if "__class__" not in self._captured or not self._parameters:
            return NOTHING
        own, itself = self._captured["__class__"].value, self.load(self._parameters[0])
        kinds = [each.kind for each in itself if isinstance(each, Instance)]
        kinds += [type(each.value) for each in aliases(itself)]
        orders = [each.__mro__ for each in (own, *kinds) if own in getattr(each, "__mro__", ())]
        return NOTHING.union(
            *(self._inherited(each[each.index(own) + 1 :], name, itself) for each in orders)
        )

    def _inherited(self, classes: Sequence[type], name: str, itself: Origins) -> Origins:
        """The attribute of the first class that has it."""
        kind = next((each for each in classes if name in vars(each)), None)
        if kind is None:
            return NOTHING
        member = vars(kind)[name]
        function = _getter(member) or member
        if is_users_function(function):
            frame = self._flow.frame(function, function.__code__, None)
            result = frame.bind([itself], ())
            return frozenset([Method(frame)]) if function is member else result
        if inspect.isroutine(member) and not isinstance(member, staticmethod | classmethod):
            parts = (each.part(name, f"{each.name}.{name}", UNKNOWN) for each in aliases(itself))
            return self.compute(itself - {*aliases(itself)}) | {*parts}
        return frozenset([Variable.in_slot(id(kind), kind.__name__, kind).attribute(name)])

    def store_attribute(self, owner: Origins, name: str, value: Origins) -> None:
        for each in aliases(owner):
            self._flow.change(each.attribute(name).slot, value)
        instances = [each for each in owner if isinstance(each, Instance)]
        for instance in instances:
            self._flow.learn(self._flow.fields[instance, name], value)
        if not instances:
            self._fill_locals(owner, value)

    def item(self, owner: Origins, key: Origins, constant: object) -> Origins:
        result = {each for each in owner if not isinstance(each, Variable | Instance | Mark)}
        for each in aliases(owner):
            if (entry := each.entry(constant)) is not None:
                result.add(entry)
                continue
            self._flow.use(frozenset([each]))
            if state.lookup_changes(each.value):
                self._flow.change(each, key)
            result |= self._flow.elements(each)
        looked_up = (self._special(owner, name, key) for name in ("__getitem__", "__missing__"))
        instances = frozenset(each for each in owner if isinstance(each, Instance))
        return self.compute(key | instances).union(result, *looked_up)

    def store_item(self, owner: Origins, value: Origins) -> None:
        for each in aliases(owner):
            self._flow.change(each, value)
        self._special(owner, "__setitem__", value, value)
        self._fill_locals(owner, value)

    def _special(self, owner: Origins, name: str, *arguments: Origins) -> Origins:
        """Calls the user's own method for an operator."""
        own = frozenset(
            each
            for each in owner
            if isinstance(each, Variable | Instance)
            and is_users_function(inspect.getattr_static(_class_of(each), name, None))
        )
        return self.call(self.attribute(own, name), arguments, ()) if own else NOTHING

    def _fill_locals(self, owner: Origins, value: Origins) -> None:
        if not aliases(owner):
            self.act_on(value)
            for each in owner:
                if isinstance(each, Local):
                    each.frame.fill(each.name, self.compute(value))

    def iterate(self, iterable: Origins) -> Origins:
        instances = {each for each in iterable if isinstance(each, Instance)}
        own = self._special(iterable, "__iter__")
        return self.in_order(iterable) | self._elements(iterable) | own | instances

    def unpack(self, sequence: Origins) -> Origins:
        """A tuple that the code builds has the origins of its items."""
        sequences = (each for each in aliases(sequence) if isinstance(each.value, list | tuple))
        return sequence | self._elements(frozenset(sequences))

    def _elements(self, containers: Origins) -> Origins:
        return NOTHING.union(*(self._flow.elements(e) for e in aliases(containers) if e != NEW_SET))

    def operate(self, left: Origins, right: Origins, in_place: bool) -> Origins:
        for each in aliases(left) if in_place else ():
            if state.is_container(each.value):
                self._flow.change(each, right)
        both = without_order(left | right) if in_place and Mark.NUMBER in left else left | right
        is_set = Mark.VIEW in both or any(
            isinstance(e.value, set | frozenset) for e in aliases(both)
        )
        return self.compute(both) | ({NEW_SET} if is_set else NOTHING)

    def make_set(self, members: Origins) -> Origins:
        return self.compute(members) | {NEW_SET}

    def give_back(self, value: Origins) -> None:
        self._flow.use(value)
        self._flow.learn(self.returned, (each for each in value if not isinstance(each, Local)))


def _class_of(origin: Variable | Instance) -> type:
    return origin.kind if isinstance(origin, Instance) else type(origin.value)


def _getter(member: Any) -> Any:
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else None


def _is_property(owner: Any, name: str) -> bool:
    """Whether `Variable.attribute` gives a function that is yet to be called."""
    if type(owner).__module__.startswith("polars_spmd.") and name in ("comm", "rank"):
        return False
    member = inspect.getattr_static(type(owner), name, None)
    return isinstance(_getter(member), FunctionType)
