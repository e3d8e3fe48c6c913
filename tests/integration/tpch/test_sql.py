import re
from pathlib import Path

import polars as pl
import pytest

from benchmarks.tpch.answers import assert_same_answer
from benchmarks.tpch.data import TABLE_NAMES
from tests.integration.tpch.conftest import dataset  # noqa: F401
from tests.support.ranks import on_ranks

# Polars 1 warns about its own translation of `DATE '...'`.
pytestmark = pytest.mark.filterwarnings("ignore:Casting from String to Date")

TEXT = Path(__file__).with_name("tpch.sql").read_text()
QUERIES = dict(re.findall(r"-- (q\d\d)\n(.*?)(?=\n\n|\Z)", TEXT, re.DOTALL))
BEYOND_POLARS_1 = {"q02", "q13", "q17"}


@pytest.mark.parametrize("name", [f"q{number:02}" for number in range(1, 23)])
def test_tpch_in_sql_is_distributed(name, dataset):  # noqa: F811
    if name in BEYOND_POLARS_1 and pl.__version__.startswith("1."):
        pytest.skip("Polars 1 cannot run this query")

    def query():
        tables = {table: pl.scan_parquet(dataset.path(table)) for table in TABLE_NAMES}
        return pl.SQLContext(tables).execute(QUERIES[name])

    expected = query().collect(engine="streaming")

    assert expected.height > 0
    for answer in on_ranks(lambda engine: query().collect(engine=engine)):
        assert_same_answer(answer, expected)
