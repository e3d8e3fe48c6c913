"""Every operator gives Polars' answer when all its tables are on disk and in pieces."""

import pytest

from tests.streaming.memory.support import ALWAYS_SPILL, check
from tests.streaming.operators.catalogue import DISTRIBUTED, FALLS_BACK, TABLE
from tests.support.ranks import cut


@pytest.mark.parametrize("name", [*DISTRIBUTED, *FALLS_BACK])
def test_catalogue(name):
    for query in [*DISTRIBUTED.get(name, ()), *FALLS_BACK.get(name, ())]:
        check(query, cut(TABLE, 9, 0), settings=ALWAYS_SPILL, fallback="silent")
