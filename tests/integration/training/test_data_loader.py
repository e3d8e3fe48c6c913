"""`local_batches` under a torch `DataLoader`: every row comes once, or there is a clear refusal."""

import polars as pl
import pytest

import polars_spmd as spmd
from tests.support.ranks import on_ranks

torch = pytest.importorskip("torch")

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("ignore:.*fork")]

ROWS = pl.LazyFrame({"n": range(103)})


class FromIterator(torch.utils.data.IterableDataset):
    def __init__(self, engine):
        self.batches = engine.local_batches(ROWS, 10, shuffle=True)

    def __iter__(self):
        return (batch["n"].to_torch() for batch in self.batches)


class FromEngine(torch.utils.data.IterableDataset):
    def __init__(self, engine):
        self.engine = engine

    def __iter__(self):
        return (b["n"].to_torch() for b in self.engine.local_batches(ROWS, 10, shuffle=True))


class FromOwnEngine(torch.utils.data.IterableDataset):
    """A worker is no rank, so its engine would have the whole table."""

    def __iter__(self):
        with spmd.SPMDEngine() as engine:
            yield from FromEngine(engine)


def read(dataset, workers=0, start=None):
    options = {"multiprocessing_context": start, "timeout": 40} if workers else {}
    batches = iter(torch.utils.data.DataLoader(dataset, None, num_workers=workers, **options))
    try:
        return [*batches]
    finally:
        if workers:  # Left to the garbage collector, this takes seconds for each.
            batches._shutdown_workers()


@pytest.mark.parametrize("dataset", [FromIterator, FromEngine])
def test_without_workers_every_row_comes_once(dataset):
    by_rank = on_ranks(lambda engine: read(dataset(engine)), 4)
    assert [*map(len, by_rank)] == [3] * 4
    assert torch.cat([*map(torch.cat, by_rank)]).sort().values.tolist() == [*range(103)]


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.parametrize("dataset", [FromIterator, FromEngine])
def test_workers_are_refused_and_the_rank_loses_no_row(dataset, start):
    def work(engine):
        rows = dataset(engine)
        if engine.rank == 0:
            with pytest.raises(spmd.SPMDError, match="num_workers=0"):
                read(rows, 2, start)
        return torch.cat(read(rows))

    assert torch.cat(on_ranks(work, 2)).sort().values.tolist() == [*range(103)]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_worker_that_opens_its_own_engine_is_refused(start):
    with pytest.raises(spmd.SPMDError, match="num_workers=0"):
        read(FromOwnEngine(), 1, start)
