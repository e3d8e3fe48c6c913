"""Abstract interpretation of one function: what each operation does to its values' origins."""

import inspect
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, NamedTuple

from polars_spmd.streaming.udfs import state, variables
from polars_spmd.streaming.udfs.bytecode import ANY_NAME, NOTHING, Keywords, Origins
from polars_spmd.streaming.udfs.origins import (
    MARKS,
    NEW_SET,
    Chosen,
    Instance,
    Mark,
    Packed,
    aliases,
    classes_of,
    variables_in,
    without_order,
)
from polars_spmd.streaming.udfs.packages import is_users_function
from polars_spmd.streaming.udfs.variables import UNKNOWN, Variable

if TYPE_CHECKING:
    from polars_spmd.streaming.udfs.dataflow import Dataflow


class Local(NamedTuple):
    """The origin of a value that was loaded from a local variable."""

    frame: "Frame"
    name: str


@dataclass(frozen=True)
class Method:
    """A function that has been given its `self`."""

    frame: "Frame"


@dataclass(frozen=True)
class Super:
    """The origin of what `super` gives in a method."""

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
        self._filled: dict[str, set[Hashable]] = defaultdict(set)
        # What decides whether the current instruction runs, each branch's way, and the calls of it.
        self.conditions = NOTHING
        self._branches: dict[int, set[Hashable]] = defaultdict(set)
        self._called_under: set[Hashable] = set()
        captured = () if outer else variables.captured_variables(function)
        self._captured = {each.name: each for each in captured}
        for name, variable in self._captured.items():
            self._locals[name].add(variable)
        self._named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        starred = iter(code.co_varnames[len(self._named) :])
        self._args = next(starred) if code.co_flags & inspect.CO_VARARGS else "*"
        self._kwargs = next(starred) if code.co_flags & inspect.CO_VARKEYWORDS else ANY_NAME
        self.compute, self.act_on = flow.compute, flow.act_on
        self.call, self.in_order = flow.call, flow.in_order

    def enter(self, branches: Sequence[int]) -> None:
        """Go on to an instruction that these branches decide on."""
        self.conditions = NOTHING.union(*(self._branches[each] for each in branches))
        self._flow.conditions = self.conditions | self._called_under

    def branch(self, position: int, tested: Origins) -> None:
        known = self._branches[position]
        self._flow.learn(known, map(Chosen, filter(_may_be_attribute, variables_in(tested))))
        self._flow.learn(known, self.conditions.union(e for e in tested if type(e) is Chosen))

    def discard_result(self, callee: Origins) -> None:
        """That tells a list's `sort`, which changes it, from a data frame's."""
        if Mark.CHANGES in callee:
            self._change_conditionally(callee)

    def _change_conditionally(self, owner: Origins) -> None:
        """A local object depends on the branches that lead to a change of it."""
        if all(each.overlaps(NEW_SET) for each in aliases(owner)):
            for frame, name in (each for each in owner if isinstance(each, Local)):
                frame.fill(name, self.conditions if frame is self else self._flow.conditions)

    def bind(self, arguments: Sequence[Origins], names: Keywords) -> Origins:
        self._flow.learn(self._called_under, self._flow.conditions)
        count, positional = len(arguments) - len(names), self.code.co_argcount
        for name, value in zip(self._named[:positional], arguments[:count], strict=False):
            self.store(name, value)
        if count > positional:
            self.store(self._args, self.pack(-1, arguments[positional:count]))
        for keyword, value in zip(names, arguments[count:], strict=True):
            left = (*self._named[min(count, positional) :], self._args, self._kwargs)
            own = keyword if keyword in self._named else self._kwargs
            for name in left if keyword == ANY_NAME else [own]:
                self.store(name, value)
        return frozenset(self.returned)

    def _owner(self, name: str) -> "Frame":
        return self._outer._owner(name) if self._outer and name in self.code.co_freevars else self

    def load(self, name: str, latest: Origins | None = None) -> Origins:
        owner = self._owner(name)
        given = owner._locals[name] if latest is None else latest
        value = frozenset([*given, *owner._filled[name], Local(owner, name)])
        # The first pass has seen the uses before the sort.
        return without_order(value) if name in owner.sorted_in_place else value

    def store(self, name: str, value: Origins) -> None:
        owner = self._owner(name)
        if owner._outer is None and name in owner.code.co_freevars:
            self._flow.change(owner._captured[name].slot, value)
        else:
            callers = NOTHING if owner is self else self._called_under
            self._flow.learn(owner._locals[name], value.union(callers))

    def fill(self, name: str, value: Origins) -> None:
        """The object that the variable holds may now contain this."""
        self._flow.learn(self._filled[name], value)

    def load_global(self, name: str) -> Origins:
        variable = variables.global_variable(self.function, name)
        return frozenset([Super(self) if variable.value is super else variable])

    def store_global(self, name: str, value: Origins) -> None:
        self._flow.change(variables.global_variable(self.function, name).slot, value)

    def load_constant(self, value: object) -> Origins:
        if isinstance(value, CodeType):
            return frozenset([self._flow.frame_of(self.function, value, self)])
        if isinstance(value, frozenset):
            return frozenset([NEW_SET])
        return frozenset([Mark.NUMBER]) if isinstance(value, int | float) else NOTHING

    def load_module(self, name: str, members: Sequence[str] | None) -> Origins:
        module = variables.imported_module(self.function, name, members)
        return frozenset([Variable.in_slot(name, name, module)]) if module else NOTHING

    def attribute(self, owner: Origins, name: str) -> Origins:
        result: set[Hashable] = {MARKS[name]} if name in MARKS else set()
        if name in state.CHANGES:
            result.add(Mark.CHANGES)
        for each in owner:
            if isinstance(each, Variable):
                found = frozenset([each.attribute(name)])
                is_property = variables.property_getter(each.value, name)
                result |= self.call(found, [], ()) if is_property else found
            elif isinstance(each, Instance):
                result |= self._flow.fields[each, name]
                result |= self._inherited(each.kind.__mro__, name, owner)
            elif isinstance(each, Super):
                result |= each.frame._of_super(name)
            elif not isinstance(each, Mark):
                result.add(each)
        return without_order(frozenset(result)) if name == "get" else frozenset(result)

    def _of_super(self, name: str) -> Origins:
        if "__class__" not in self._captured or not self._named:
            return NOTHING
        own, itself = self._captured["__class__"].value, self.load(self._named[0])
        kinds = classes_of(itself).values()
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
        function = variables.getter_of(member) or member
        if is_users_function(function):
            frame = self._flow.frame_of(function)
            result = frame.bind([itself], ())
            return frozenset([Method(frame)]) if function is member else result
        if name == "__class__":
            return frozenset([Variable.of_class(classes[0])])
        if inspect.isdatadescriptor(member):  # A slot, or a named tuple's field.
            return NOTHING
        if inspect.isroutine(member) and not isinstance(member, staticmethod | classmethod):
            parts = (each.part(name, f"{each.name}.{name}", UNKNOWN) for each in aliases(itself))
            return self.compute(itself - {*aliases(itself)}) | {*parts}
        return frozenset([Variable.of_class(kind).attribute(name)])

    def store_attribute(self, owner: Origins, name: str, value: Origins) -> None:
        for each in _mutable(owner):
            self._flow.change(each.attribute(name).slot, value)
        instances = [each for each in owner if isinstance(each, Instance)]
        for instance in instances:
            self._flow.learn(self._flow.fields[instance, name], value | self._flow.conditions)
        if not instances:
            self._fill_locals(owner, value)

    def item(self, owner: Origins, key: Origins, constant: object) -> Origins:
        result = {e for e in owner if not isinstance(e, Variable | Instance | Mark | Packed)}
        result |= self._flow.held(owner) | ({NEW_SET} if Mark.HOLDS_SETS in owner else NOTHING)
        for each in aliases(owner):
            if (entry := each.entry(constant)) is not None:
                result.add(entry)
                continue
            self._flow.use(frozenset([each]))
            if state.lookup_changes(each.value):
                self._flow.change(each, key)
            result |= self._flow.elements(each)
        looked_up = (self.special(owner, name, key) for name in ("__getitem__", "__missing__"))
        instances = frozenset(each for each in owner if isinstance(each, Instance))
        return self.compute(key | instances).union(result, *looked_up)

    def store_item(self, owner: Origins, value: Origins) -> None:
        for each in _mutable(owner):
            self._flow.change(each, value)
        self.special(owner, "__setitem__", value, value)
        self._fill_locals(owner, value)

    def special(self, owner: Origins, name: str, *arguments: Origins) -> Origins:
        """Calls the user's own method for an operator."""
        methods = {e: inspect.getattr_static(c, name, None) for e, c in classes_of(owner).items()}
        own = frozenset(each for each, method in methods.items() if is_users_function(method))
        return self.call(self.attribute(own, name), arguments, ()) if own else NOTHING

    def _fill_locals(self, owner: Origins, value: Origins) -> None:
        self._change_conditionally(owner)
        if not _mutable(owner):
            self.act_on(value)
            for each in owner:
                if isinstance(each, Local):
                    each.frame.fill(each.name, self.compute(value))

    def iterate(self, iterable: Origins) -> Origins:
        instances = {each for each in iterable if isinstance(each, Instance)}
        own = self.special(iterable, "__iter__")
        elements = self._elements(iterable) | self._flow.held(iterable)
        return self.in_order(iterable) | elements | own | instances

    def pack(self, place: int, items: Sequence[Origins]) -> Origins:
        known = self._flow.items[packed := Packed((self, place))]
        known += [set() for _ in items[len(known) :]]
        for held, item in zip(known, items, strict=False):
            self._flow.learn(held, item)
        return frozenset([packed]).union(*items)

    def spread(self, sequence: Origins) -> tuple[list[Origins], Origins]:
        """What is known to be at each position, and what may be at any."""
        packed = {each for each in sequence if isinstance(each, Packed)}
        inner = {e for tuple_ in packed for item in self._flow.items[tuple_] for e in item}
        columns = zip_longest(*(self._flow.items[e] for e in packed - inner), fillvalue=NOTHING)
        known = [NOTHING.union(*column) for column in columns]
        others = sequence.difference(packed, *known)
        sequences = (each for each in aliases(others) if isinstance(each.value, list | tuple))
        return known, others | self._elements(frozenset(sequences)) | self._flow.held(others)

    def unpack(self, sequence: Origins, count: int) -> list[Origins]:
        known, others = self.spread(sequence)
        if len(known) != count:
            known = [NOTHING.union(*known)] * count
        return [each | others for each in known]

    def make_function(self, parts: Origins) -> Origins:
        """The parts are its code, its default values and its annotations."""
        frames = frozenset(each for each in parts if isinstance(each, Frame))
        defaults = frozenset(each for each in aliases(parts) if state.is_container(each.value))
        for frame in frames:
            frame.bind([defaults], (ANY_NAME,))
        return frames | self.compute(parts - frames)

    def _elements(self, containers: Origins) -> Origins:
        return NOTHING.union(*(self._flow.elements(e) for e in aliases(containers) if e != NEW_SET))

    def operate(self, left: Origins, right: Origins, in_place: bool) -> Origins:
        for each in aliases(left) if in_place else ():
            if state.is_container(each.value):
                self._flow.change(each, right)
        both = without_order(left | right) if in_place and Mark.NUMBER in left else left | right
        has_set = any(isinstance(each.value, set | frozenset) for each in aliases(both))
        return self.make_set(both) if has_set or Mark.VIEW in both else self.compute(both)

    def make_set(self, members: Origins) -> Origins:
        return self.compute(members) | {NEW_SET}

    def give_back(self, value: Origins) -> None:
        self._flow.use(value)
        value |= self.conditions
        self._flow.learn(self.returned, (each for each in value if not isinstance(each, Local)))


def _may_be_attribute(variable: Variable) -> bool:
    """Or a function that reads one. Ranks compare other variables however they are used."""
    is_own = variable.whole.is_hidden and not variable.whole.is_in_library_object
    return is_own or is_users_function(variable.value)


def _mutable(origins: Origins) -> list[Variable]:
    """A `None` among them, say, is a default value that the code has replaced."""
    return [each for each in aliases(origins) if not state.is_immutable(each.value)]
