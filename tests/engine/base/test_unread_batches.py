"""`collect_batches` stays within the memory limit, however slow its reader is."""

import polars as pl
import pytest

import polars_spmd as spmd
from tests.collectives.support import eventually
from tests.engine.support import assert_usable, own_numbers
from tests.streaming.memory.support import on_ranks, usage

LIMIT = 1 << 20
# Ten times the limit, on three ranks.
ROWS = 10 * LIMIT // 8 // 3


def unread_batches(engine):
    """A reader whose query has ended."""
    reader = own_numbers(engine, ROWS).collect_batches(engine=engine)
    eventually(lambda: engine.queries().is_empty())
    return reader


def assert_all_is_freed(engine):
    eventually(lambda: (usage(engine).used, usage(engine).open_files) == (0, 0))


@pytest.mark.parametrize("ranks", [1, 3])
def test_unread_batches_wait_on_disk_and_hold_up_no_rank(ranks):
    def work(engine):
        reader = unread_batches(engine)
        assert 0 < usage(engine).used <= LIMIT // 8
        assert usage(engine).spilled > ranks * ROWS * 8 - LIMIT // 8
        assert pl.concat(reader)["n"].equals(pl.int_range(ranks * ROWS, eager=True))
        assert_all_is_freed(engine)

    on_ranks(work, ranks, memory_limit=LIMIT)


def test_a_dropped_reader_frees_its_memory_and_file():
    def work(engine):
        reader = unread_batches(engine)
        assert usage(engine).open_files == 1
        del reader
        assert_all_is_freed(engine)

    on_ranks(work, 2, memory_limit=LIMIT)


def test_a_disk_that_refuses_unread_batches_fails_the_query(tmp_path):
    (tmp_path / "file").touch()

    def work(engine):
        reader = unread_batches(engine)
        with pytest.raises(spmd.SPMDError, match="cannot create a spill file"):
            list(reader)
        assert_usable(engine)

    on_ranks(work, 1, memory_limit=LIMIT, spill_dir=tmp_path / "file" / "folder")
