"""The options of single queries, which `with_options` sets."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from polars_spmd.common.sizes import parse_size

# Below this it is surely a number that lacks its unit.
_LEAST_MEMORY = 1 << 16
_LARGEST_PRIORITY = (1 << 63) - 1
# A zero that can be told from the user's.
SAME_PRIORITY: int = type("SamePriority", (int,), {})(0)


@dataclass(frozen=True)
class QueryOptions:
    """The arguments of `with_options`, checked."""

    name: str | None = None
    time_limit: float | None = None
    memory_limit: int | None = None
    priority: int = 0

    def updated(
        self, name: Any, time_limit: Any, memory_limit: Any, priority: Any
    ) -> "QueryOptions":
        """These options, but for those that are given."""
        name = self.name if name is None else name
        time_limit = self.time_limit if time_limit is None else time_limit
        memory_limit = self.memory_limit if memory_limit is None else memory_limit
        priority = self.priority if priority is SAME_PRIORITY else priority
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string or None, not {name!r}")
        if time_limit is not None:
            if not isinstance(time_limit, Real) or isinstance(time_limit, bool):
                raise TypeError(f"time_limit must be a number of seconds, not {time_limit!r}")
            if not float(time_limit) > 0:
                raise ValueError(f"time_limit must be more than 0 seconds, not {time_limit!r}")
        if not isinstance(priority, Integral) or isinstance(priority, bool):
            raise TypeError(f"priority must be an integer, not {priority!r}")
        if abs(int(priority)) > _LARGEST_PRIORITY:
            raise ValueError(f"priority must fit in 64 bits, and {priority} does not")
        seconds = None if time_limit in (None, math.inf) else float(time_limit)
        text = None if name is None else str.__str__(name)
        return QueryOptions(text, seconds, valid_memory_limit(memory_limit), int(priority))

    @property
    def title(self) -> str:
        return "the query" if self.name is None else f"the query {self.name!r}"

    @property
    def agreed(self) -> str:
        """Those that must be the same on all ranks. Each rank keeps its own time."""
        given = {"memory_limit": self.memory_limit, "priority": self.priority}
        return "".join(f" {name}={value}" for name, value in given.items() if value)


NO_OPTIONS = QueryOptions()


def valid_memory_limit(memory_limit: object) -> int | None:
    limit = parse_size(memory_limit)
    if memory_limit is not None and (limit is None or limit < _LEAST_MEMORY):
        wanted = 'a number of bytes or text such as "4GiB", of at least 64 KiB'
        raise ValueError(f"memory_limit must be {wanted}, not {memory_limit!r}")
    return limit
