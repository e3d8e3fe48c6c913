"""The queries themselves, in plain Polars: the engine's tests are only as good as these."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from benchmarks.tpch.answers import assert_same_answer
from benchmarks.tpch.queries import QUERIES
from benchmarks.tpch.variants import UNROUNDED, VARIANTS

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("error::DeprecationWarning")]


@pytest.mark.parametrize("name", QUERIES)
def test_query_selects_some_data(name, plain_answer):
    answer = plain_answer(name)
    assert answer.height > 0
    assert any(answer.row(0)), "a sum over no rows is 0"


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_equals_its_original(name, plain_answer):
    variant, original = plain_answer(name), plain_answer(name.partition("_")[0])
    if name in UNROUNDED:
        as_floats = {pl.selectors.decimal(): pl.Float64}
        assert_frame_equal(variant.cast(as_floats), original.cast(as_floats), rel_tol=1e-6)
    else:
        assert_same_answer(variant, original)
