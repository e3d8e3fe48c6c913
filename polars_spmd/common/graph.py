"""Walks plans without recursion, since they can be thousands of nodes deep."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, Protocol, Self, TypeVar


class _HasInputs(Protocol):
    @property
    def inputs(self) -> Sequence[Self]: ...


N = TypeVar("N", bound=_HasInputs)


def inputs_first(
    roots: Iterable[N], inputs_of: Callable[[N], Sequence[N]] = attrgetter("inputs")
) -> list[N]:
    """Every node once, after its inputs, in an order that depends only on the plan's shape."""
    order: list[N] = []
    seen: set[N] = set()
    path: list[N] = []
    unvisited = [iter(roots)]
    while unvisited:
        for node in unvisited[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                unvisited.append(iter(inputs_of(node)))
                break
        else:
            unvisited.pop()
            if path:
                order.append(path.pop())
    return order


def at_or_above(nodes: Iterable[N], test: Callable[[N], object]) -> set[N]:
    """Those that pass the test, and all that read them. Each node must come after its inputs."""
    found: set[N] = set()
    for node in nodes:
        if not found.isdisjoint(node.inputs) or test(node):
            found.add(node)
    return found


def count_readers(nodes: Iterable[N]) -> Counter[N]:
    return Counter([each for node in nodes for each in node.inputs])


def dicts_in(value: Any) -> Iterator[dict[str, Any]]:
    """Every dictionary in a decoded plan, or in a piece of one."""
    pending = [value]
    while pending:
        item = pending.pop()
        if type(item) is dict:
            yield item
            pending += item.values()
        elif type(item) is list:
            pending += item
