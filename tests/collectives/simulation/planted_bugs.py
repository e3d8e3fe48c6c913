"""Two ways of numbering operations that look reasonable, and are not."""

from collections.abc import Callable
from itertools import count

from polars_spmd.collectives.ids import IN_ORDER, Path
from polars_spmd.collectives.protocol.scope_tree import Scope, ScopeTree


class _FlatIds(ScopeTree):
    """Never accuses a rank of skipping, so that only the numbering itself is on trial."""

    def why_never(self, path: Path) -> str | None:
        return None


def one_pool_per_process() -> Callable[[], ScopeTree]:
    """The lowest ID that this process is not using. It is handed back when its operation ends."""
    in_use: set[int] = set()

    class Pool(_FlatIds):
        def take(self, scope: Scope, label: str = IN_ORDER) -> Path:
            number = next(number for number in count() if number not in in_use)
            in_use.add(number)
            return (("pool", number),)

        def release(self, path: Path) -> None:
            if path[0][0] == "pool":
                in_use.discard(path[0][1])
            else:
                super().release(path)

    return Pool


def one_pool_per_query() -> Callable[[], ScopeTree]:
    """Each query and scope counts from zero, and the ID does not say whose count it is."""

    class Pool(_FlatIds):
        def take(self, scope: Scope, label: str = IN_ORDER) -> Path:
            path = super().take(scope, label)
            super().release(path)
            return (("pool", path[-1][1]),)

    return Pool
