import pytest

import polars_spmd as spmd
from tests.streaming.operators.catalogue import DISTRIBUTED, FALLS_BACK, TABLE
from tests.support.ranks import check, cut


def examples(catalogue):
    return [
        pytest.param(query, id=f"{name}-{number}")
        for name, queries in catalogue.items()
        for number, query in enumerate(queries)
    ]


@pytest.mark.parametrize("query", examples(DISTRIBUTED))
def test_distributed(query):
    check(query, cut(TABLE, 4, 5), strategies=["shuffle", "prune"])
    check(query, cut(TABLE, 0, 5, 0, 1), strategies=["all-gather"])
    check(query, cut(TABLE))
    check(lambda: query(TABLE.lazy()), strategies=["unforced", "by size"], local_engine="in-memory")


@pytest.mark.parametrize("query", examples(FALLS_BACK))
def test_falls_back(query):
    with pytest.raises(spmd.FallbackError, match="cannot be distributed"):
        check(query, cut(TABLE, 4, 5))
    check(query, cut(TABLE, 4, 0), fallback="silent")
