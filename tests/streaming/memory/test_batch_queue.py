import os

import polars as pl

from polars_spmd.streaming.memory.batch_queue import BatchQueue
from polars_spmd.streaming.memory.pool import MemoryPool
from tests.streaming.memory.support import open_files


def test_a_reader_that_stays_behind_lets_go_of_what_it_has_read(tmp_path):
    pool = MemoryPool(0, str(tmp_path))
    batches = BatchQueue(pool)
    for number in range(30):
        batches.add(0, pl.DataFrame({"n": [number]}))
        if number >= 5:
            assert batches.get(0).item() == number - 5
            assert pool.statistics().open_files in (1, 2)
    # Some batch has been on disk all the time.
    on_disk = sum(map(os.path.getsize, open_files(tmp_path)))
    assert on_disk < pool.statistics().spilled / 2


def test_batches_of_python_objects_stay_in_memory(tmp_path):
    batches, objects = BatchQueue(MemoryPool(0, str(tmp_path))), [object(), object()]
    for each in objects:
        batches.add(0, pl.Series([each], dtype=pl.Object).to_frame())
    assert [batches.get(0).item() for _ in objects] == objects
