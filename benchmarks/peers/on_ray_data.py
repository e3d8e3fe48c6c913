"""One shuffled epoch with Ray Data's `streaming_split`. Start it only through `isolation`."""

import argparse
import json
import os
import time
from pathlib import Path

import ray
from ray.data import DataIterator

# A full shuffle holds the table twice. With this much it never spills.
_OBJECT_STORE_TABLES = 3
_LEAST_OBJECT_STORE_BYTES = 256 << 20
_WARM_UP_ROWS = 100_000


# Without a core of its own, so that Ray Data's tasks get them all.
@ray.remote(num_cpus=0)
class Trainer:
    def read(self, shard: DataIterator, batch_size: int, buffer_rows: int | None) -> list[float]:
        """When its first batch came, its rows, and the sum of their IDs."""
        first, rows, total = 0.0, 0, 0
        for batch in shard.iter_batches(
            batch_size=batch_size,
            batch_format="pyarrow",
            prefetch_batches=2,
            local_shuffle_buffer_size=buffer_rows,
        ):
            first = first or time.monotonic()
            rows, total = rows + len(batch), total + int(batch["id"].to_numpy().sum())
        return [first, rows, total]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("output", type=Path)
    for name in ("workers", "batch-size", "table-bytes", "buffer-rows"):
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()
    ray.init(
        address="local",
        num_cpus=len(os.sched_getaffinity(0)),
        object_store_memory=max(
            _LEAST_OBJECT_STORE_BYTES, _OBJECT_STORE_TABLES * options.table_bytes
        ),
        include_dashboard=False,
        log_to_driver=False,
        logging_level="error",
    )
    ray.data.DataContext.get_current().enable_progress_bars = False
    trainers = [Trainer.remote() for _ in range(options.workers)]

    def epoch(buffer_rows: int | None, most_rows: int | None = None) -> list[float]:
        start = time.monotonic()
        table = ray.data.read_parquet(options.data)
        table = table if most_rows is None else table.limit(most_rows)
        table = table if buffer_rows else table.random_shuffle(seed=0)
        shards = table.streaming_split(options.workers, equal=True)
        reads = [
            trainer.read.remote(shard, options.batch_size, buffer_rows)
            for trainer, shard in zip(trainers, shards, strict=True)
        ]
        firsts, rows, totals = zip(*ray.get(reads), strict=True)
        return [time.monotonic() - start, max(firsts) - start, sum(rows), sum(totals)]

    try:
        epoch(None, _WARM_UP_ROWS)
        ways = {"random_shuffle()": None, "local_shuffle_buffer_size": options.buffer_rows}
        options.output.write_text(json.dumps({name: epoch(rows) for name, rows in ways.items()}))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main()
