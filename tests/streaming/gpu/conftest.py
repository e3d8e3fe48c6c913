import re

import polars as pl
import pytest

from polars_spmd.streaming.runtime.context import ExecutionContext
from tests.streaming.gpu.support import PretendedGpus, cudf_polars, gpu_count


@pytest.fixture
def gpus(monkeypatch):
    cudf_polars()
    gpus = PretendedGpus()
    gpus.install(monkeypatch)
    return gpus


@pytest.fixture
def device():
    if not gpu_count():
        pytest.skip("needs an NVIDIA GPU, and CUDA finds none")


@pytest.fixture
def cpu_work(monkeypatch):
    """The plans that ranks have run on the CPU, if they read files, filter, join, group or sort."""
    plans = []

    def spy_on(owner, name, position):
        original = getattr(owner, name)

        def spy(*arguments, **options):
            plan = arguments[position].explain(engine="in-memory")
            if re.search("Parquet SCAN|FILTER|JOIN|AGGREGATE|SORT|UNIQUE", plan):
                plans.append(plan)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, spy)

    spy_on(ExecutionContext, "collect", 1)
    spy_on(pl.LazyFrame, "sink_batches", 0)
    return plans
