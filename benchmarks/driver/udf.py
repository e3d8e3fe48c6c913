"""Times one way to apply a pure-Python function to a file's rows, and to those of a frame.

`python -m benchmarks.driver.udf WAY FILE PROCESSES` prints the seconds and a digest of each answer.
Daft's environment runs it too, so it imports the rest only inside functions.
"""

import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

WAYS = ("plain", "ProcessEngine", "Pool", "Daft")
SOURCES = ("file", "frame")

# For each source, a function that gives the scores as something with `to_list` or `to_pylist`.
Queries = dict[str, Callable[[], Any]]


def score(text: str) -> int:
    total = 0
    for _ in range(28):
        for letter in text:
            total = (total * 31 + ord(letter)) % 1_000_003
    return total


@contextmanager
def _on_polars(path: str, engine: Any) -> Iterator[Queries]:
    import polars as pl

    rows, scores = pl.read_parquet(path), pl.col("text").map_elements(score, pl.Int64)
    with engine as chosen:
        yield {
            "file": lambda: pl.scan_parquet(path).with_columns(score=scores).collect(engine=chosen),
            "frame": lambda: rows.lazy().with_columns(score=scores).collect(engine=chosen),
        }


@contextmanager
def _on_pool(path: str, processes: int) -> Iterator[Queries]:
    import multiprocessing

    import polars as pl

    def scored(rows: pl.DataFrame) -> pl.DataFrame:
        return rows.with_columns(score=pl.Series(pool.map(score, rows["text"].to_list())))

    rows = pl.read_parquet(path)
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        yield {"file": lambda: scored(pl.read_parquet(path)), "frame": lambda: scored(rows)}


@contextmanager
def _on_daft(path: str, processes: int) -> Iterator[Queries]:
    import daft

    @daft.cls(use_process=True, max_concurrency=processes)
    class Scorer:
        def __call__(self, text: str) -> int:
            return score(text)

    def scored(rows: Any) -> Any:
        # Without this it gives the one batch to one process.
        batches = rows.into_batches(1000)
        return batches.with_column("score", Scorer()(daft.col("text"))).to_arrow()

    rows = daft.read_parquet(path).collect()
    yield {"file": lambda: scored(daft.read_parquet(path)), "frame": lambda: scored(rows)}


def _opened(way: str, path: str, processes: int) -> Any:
    if way == "ProcessEngine":
        import polars_spmd as spmd

        return _on_polars(path, spmd.ProcessEngine(processes, fallback="raise", progress=False))
    if way == "plain":
        from contextlib import nullcontext

        return _on_polars(path, nullcontext("auto"))
    return (_on_pool if way == "Pool" else _on_daft)(path, processes)


def main() -> None:
    way, path, processes = sys.argv[1:]
    outcomes = {}
    with _opened(way, path, int(processes)) as queries:
        queries["file"]()
        for source in SOURCES:
            began = time.perf_counter()
            answer = queries[source]()["score"]
            seconds = time.perf_counter() - began
            scores = answer.to_pylist() if way == "Daft" else answer.to_list()
            outcomes[source] = seconds, hashlib.sha256(repr(scores).encode()).hexdigest()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
