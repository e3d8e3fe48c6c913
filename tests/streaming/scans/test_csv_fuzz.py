"""Random CSV files, cut wherever the shares happen to fall, against plain Polars."""

import os
import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from polars_spmd.streaming.scans import records
from tests.support.ranks import on_ranks

SEEDS = range(int(os.environ.get("CSV_FUZZ_SEEDS", "3")))
FILES_PER_SEED = 12


def random_scan(rng, scan=pl.scan_csv):
    separator, quote = rng.choice(",;\t"), rng.choice('""\'')
    eol = rng.choice(["\n", "\n", "\r\n", "\r"])
    comment = rng.choice([None, "#", "//"])
    width, has_header = rng.randint(1, 4), rng.random() < 0.7
    awkward = [separator, eol, quote * 2, f"{eol}{comment}", f"{eol}1{separator}", "é", "x" * 40]

    def field():
        if rng.random() < 0.4:
            return quote + "".join(rng.choices(awkward, k=rng.randint(0, 4))) + quote
        return rng.choice(["", "1", "-2.5", "NA", "x^", "a#b", " ", "\ufeff"])

    def line():
        if comment and rng.random() < 0.2:
            return comment + quote * rng.randint(0, 3)
        return "" if rng.random() < 0.05 else separator.join(field() for _ in range(width))

    skip = rng.choice(["skip_rows", "skip_lines", "skip_rows_after_header"])
    skipped = rng.choice([0, 0, 1, 3])
    title = {"skip_rows": f"{quote}a{eol}b{quote}", "skip_lines": f"5{quote}"}.get(skip)
    top = [title] * skipped if title else []
    top += [separator.join(f"c{at}" for at in range(width))]

    def text():
        lines = top + [line() for _ in range(rng.randint(4, 25))]
        return rng.choice(["", "\ufeff"]) + eol.join(lines) + rng.choice(["", eol])

    return scan(
        [text().encode() for _ in range(rng.choice([1, 1, 3]))],
        separator=separator,
        quote_char=quote,
        eol_char=eol[-1],
        comment_prefix=comment,
        has_header=has_header,
        null_values=rng.choice([None, "NA"]),
        row_index_name=rng.choice([None, "at"]),
        **{skip: skipped},
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_any_cut_gives_plain_polars_rows(seed, monkeypatch):
    # So that the state is also carried from one window of the search to the next.
    monkeypatch.setattr(records, "_FIRST_WINDOW", 5)
    monkeypatch.setattr(records, "_LARGEST_WINDOW", 20)
    rng = random.Random(seed)
    readable = []
    for _ in range(FILES_PER_SEED):
        query = random_scan(rng)
        try:
            readable.append((query, query.collect()))
        except pl.exceptions.PolarsError:
            continue
    assert len(readable) > FILES_PER_SEED / 3

    def work(engine):
        return [query.collect(engine=engine) for query, _ in readable]

    for (_, expected), found in zip(readable, on_ranks(work, 2 + seed % 5)[0], strict=True):
        assert_frame_equal(found, expected)
