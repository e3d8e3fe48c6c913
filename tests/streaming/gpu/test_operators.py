"""Every operator gives Polars' answer on the GPU path, and planning foresees cuDF's refusals."""

import warnings

import pytest

import polars_spmd as spmd
from tests.streaming.operators.catalogue import DISTRIBUTED, FALLS_BACK, TABLE
from tests.support.ranks import check, cut

NAMES = [*DISTRIBUTED, *FALLS_BACK]


def warnings_of(name, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", spmd.FallbackWarning)
        for query in [*DISTRIBUTED.get(name, ()), *FALLS_BACK.get(name, ())]:
            check(query, cut(TABLE, 11), local_engine="gpu", fallback="warn", **options)
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("name", NAMES)
def test_in_pieces_of_a_few_rows(name, gpus):
    gpus.memory, gpus.capacity = 2000, 1 << 30
    messages = warnings_of(name, strategies=["by size"])
    assert not [each for each in messages if each.startswith("a step of the query")]


@pytest.mark.parametrize("name", NAMES)
def test_on_a_device(name, device):
    warnings_of(name)
