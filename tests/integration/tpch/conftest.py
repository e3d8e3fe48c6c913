import functools
import math

import pyarrow.parquet as pq
import pytest

from benchmarks.tpch.data import TABLE_NAMES, ensure_dataset
from benchmarks.tpch.variants import QUERIES_AND_VARIANTS

# Small, yet every query has an answer. At 0.02, q11 has none.
SCALE = 0.03
# Divides evenly among neither 2 nor 3 ranks.
ROW_GROUPS = 5


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """TPC-H with every table, however small, in several row groups, so that every scan splits."""
    dataset = ensure_dataset(SCALE, tmp_path_factory.mktemp("tpch"))
    for path in map(dataset.path, TABLE_NAMES):
        table = pq.read_table(path)
        pq.write_table(table, path, row_group_size=math.ceil(table.num_rows / ROW_GROUPS))
    return dataset


@pytest.fixture(scope="session")
def plain_answer(dataset):
    """A function from a query's name to what plain Polars returns for it."""

    @functools.cache
    def answer(name):
        return QUERIES_AND_VARIANTS[name](dataset.scan()).collect(engine="streaming")

    return answer
