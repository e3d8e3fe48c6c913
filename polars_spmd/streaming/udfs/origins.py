"""Origins: the abstract values of the dataflow analysis, which say what a value comes from."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from polars_spmd.streaming.udfs.bytecode import Origins
from polars_spmd.streaming.udfs.variables import Variable

# Stands for every set that the code makes.
NEW_SET = Variable(("set", "set"), "a set", frozenset(), is_hidden=True)


@dataclass(frozen=True)
class Derived:
    """A value that was computed from the variable. A bare `Variable` is that very object."""

    variable: Variable
    # Whether it depends on the order in which a set or a dictionary gives its members.
    from_order: bool = False


@dataclass(frozen=True)
class Chosen:
    """A value that a branch on the variable has chosen."""

    variable: Variable


@dataclass(frozen=True)
class Instance:
    """Stands for every object of a user's class that the code makes."""

    kind: type


@dataclass(frozen=True)
class Holder:
    """A new container or iterator with the variable's own elements, as from `zip` or `sorted`."""

    variable: Variable


@dataclass(frozen=True)
class AnyAttribute:
    """The result of `getattr` on the variable, whose attribute's name is not known."""

    variable: Variable


@dataclass(frozen=True)
class Packed:
    """A tuple that the code builds. Its items' origins stand beside it, and it tells them apart."""

    place: Hashable


class Mark(Enum):
    """What the code shows about a local value: by a constant, or by a method's name."""

    # A constant, and so perhaps the start of a sum.
    NUMBER = auto()
    CHANGES = auto()
    HIDES_ORDER = auto()
    HOLDS_SETS = auto()
    SHOWS_ORDER = auto()
    SORTS = auto()
    # It acts as a set.
    VIEW = auto()


MARKS = {
    **dict.fromkeys(("endswith", "is_in", "isin", "startswith"), Mark.HIDES_ORDER),
    "extend": Mark.SHOWS_ORDER,
    "format": Mark.SHOWS_ORDER,
    "items": Mark.VIEW,
    "join": Mark.SHOWS_ORDER,
    "keys": Mark.VIEW,
    "sort": Mark.SORTS,
}


def aliases(origins: Iterable[Hashable]) -> list[Variable]:
    return [each for each in origins if isinstance(each, Variable)]


def classes_of(origins: Origins) -> dict[Hashable, type]:
    """Of the objects among these."""
    new: dict[Hashable, type] = {each: each.kind for each in origins if isinstance(each, Instance)}
    return new | {each: type(each.value) for each in aliases(origins)}


def variables_in(origins: Iterable[Hashable]) -> Iterator[Variable]:
    for each in origins:
        if isinstance(each, Variable | Derived):
            yield each if isinstance(each, Variable) else each.variable


def without_order(origins: Origins) -> Origins:
    return frozenset(Derived(e.variable) if isinstance(e, Derived) else e for e in origins)
