"""Builds the rings, trees and stars along which arrays travel, and chooses among them.

Each shape is a tree over the ranks, of which a rank needs to know only its own links. `hosts` gives
the number of each rank's host.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

Algorithm = Literal["ring", "tree"]
Hosts = tuple[int, ...]

# Bytes for each rank from which the ring beats the trees: see docs/reference/benchmarks.md.
_RING_FROM_ON_ONE_HOST = 1 << 20
_RING_FROM_ACROSS_HOSTS = 64 << 10


class TreeLinks(NamedTuple):
    """One rank's parent and children in a tree."""

    parent: int | None
    children: tuple[int, ...]


def check_algorithm(algorithm: object) -> None:
    if algorithm is not None and algorithm not in ("ring", "tree"):
        raise ValueError(f"algorithm must be 'ring', 'tree' or None, not {algorithm!r}")


def for_reduction(
    hosts: Hosts, rank: int, owner: int | None, nbytes: int, algorithm: Algorithm | None
) -> list[tuple[TreeLinks, TreeLinks]]:
    """The ways up and down, for each equal part of a block that goes to `owner` or to all ranks.

    Each element is folded along one path and then copied, so all ranks get the same bits.
    """
    # The ring loads each link least, and the trees take fewest steps.
    threshold = _RING_FROM_ACROSS_HOSTS if any(hosts) else _RING_FROM_ON_ONE_HOST
    if algorithm == "tree" or (algorithm is None and nbytes < threshold * len(hosts)):
        trees = double_tree(hosts, rank, owner)
        return [(up, up if owner is None else star(rank, owner, ())) for up in trees]
    if owner is not None:
        return [(ring(hosts, rank, owner, inward=True), star(rank, owner, ()))]
    roots = range(len(hosts))
    return [(ring(hosts, rank, root, inward=True), ring(hosts, rank, root)) for root in roots]


def outward(
    hosts: Hosts, rank: int, source: int, sources: int, algorithm: Algorithm | None
) -> Sequence[TreeLinks]:
    """The ways, one for each equal part, by which the array of `source` reaches all ranks."""
    if algorithm == "tree" or (algorithm is None and 2 * sources <= len(hosts) > 2):
        return double_tree(hosts, rank, source)
    # When most ranks send, passing arrays on saves nothing but traffic between hosts.
    if algorithm == "ring" or 1 < len(set(hosts)) < len(hosts):
        return [ring(hosts, rank, source)]
    return [star(rank, source, range(len(hosts)))]


def ring(hosts: Hosts, rank: int, root: int, *, inward: bool = False) -> TreeLinks:
    """The ring, cut open at `root`. Data goes round the same way, whether inward or outward."""
    order, positions = _ring_order(hosts)
    position, step = positions[rank], -1 if inward else 1
    parent, child = order[(position - step) % len(order)], order[(position + step) % len(order)]
    return TreeLinks(None if rank == root else parent, () if child == root else (child,))


def star(rank: int, root: int, leaves: Sequence[int]) -> TreeLinks:
    if rank == root:
        return TreeLinks(None, tuple(leaf for leaf in leaves if leaf != root))
    return TreeLinks(root if rank in leaves else None, ())


@lru_cache(maxsize=4096)
def double_tree(hosts: Hosts, rank: int, root: int | None) -> tuple[TreeLinks, TreeLinks]:
    """Two binary trees, each for half of the data. An inner node of one is a leaf of the other.

    The hosts form such a pair, and so do the ranks of each host. `root` sits above both trees.
    """
    groups: dict[int, list[int]] = {} if root is None else {hosts[root]: [root]}
    for member, host in enumerate(hosts):
        if member != root:
            groups.setdefault(host, []).append(member)

    def links(step: int) -> TreeLinks:
        parents: dict[int, int] = {}
        leaders = [_grow(parents, group, step, root) for group in groups.values()]
        _grow(parents, leaders, step, root)
        children = tuple(child for child, parent in parents.items() if parent == rank)
        return TreeLinks(parents.get(rank), children)

    return links(1), links(-1)


def _grow(parents: dict[int, int], members: list[int], step: int, root: int | None) -> int:
    """Join `members` like a binary heap, whose second half is its leaves. Returns the top."""
    if members[0] == root:
        if len(members) > 1:
            parents[_grow(parents, members[1:], step, None)] = members[0]
        return members[0]
    heap = members[::step]
    parents.update((heap[i], heap[(i - 1) // 2]) for i in range(1, len(heap)))
    return heap[0]


@lru_cache(maxsize=64)
def _ring_order(hosts: Hosts) -> tuple[list[int], dict[int, int]]:
    """Host by host, so that the ring enters and leaves each once."""
    order = sorted(range(len(hosts)), key=hosts.__getitem__)
    return order, {rank: position for position, rank in enumerate(order)}
