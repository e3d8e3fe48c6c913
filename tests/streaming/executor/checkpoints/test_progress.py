"""A UDF's finished work is saved piece by piece, and reused on any number of ranks."""

import logging
import os
import stat

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.common.polars_compat import IS_POLARS_1
from tests.support.checkpoints import ROWS, count_call

pytestmark = pytest.mark.usefixtures("free_writes")
MOST_CALLS = 0.35 * ROWS


def collecting(query):
    return lambda engine: query().collect(engine=engine)


def on_frames(job):
    folder = str(job.folder)

    def twice_or_never(rows):
        count_call(folder, rows.height)
        return rows.filter(pl.col("id") % 3 > 0).with_columns(n=[1, 2]).explode("n")

    schema = {**job.rows.schema, "n": pl.Int64}
    return pl.scan_parquet(job.input).map_batches(twice_or_never, streamable=True, schema=schema)


def on_batches(job):
    folder = str(job.folder)

    def negate(values):
        count_call(folder, len(values))
        return -values

    value = pl.col("id").map_batches(negate, pl.Int64, is_elementwise=True)
    return pl.scan_parquet(job.input).select("key", value)


def on_groups(job, maintain_order):
    folder = str(job.folder)

    def ends(group):
        count_call(folder, group.height)
        return group[[0, -1]]

    groups = pl.scan_parquet(job.input).group_by("key", maintain_order=maintain_order)
    result = groups.map_groups(ends, job.rows.schema)
    return result if maintain_order else result.sort("id")


def in_agg(job):
    folder = str(job.folder)

    def span(values):
        count_call(folder, len(values))
        return values[-1] - values[0]

    value = pl.col("id").map_batches(span, pl.Int64, returns_scalar=True)
    return pl.scan_parquet(job.input).group_by("key", maintain_order=True).agg(value)


def from_items(job):
    folder = str(job.folder)

    def load(item):
        count_call(folder, 4)
        yield from (pl.DataFrame({"id": [item] * (item % 3)}, {"id": pl.Int64}) for _ in range(2))

    return spmd.from_map(load, range(ROWS // 4), schema={"id": pl.Int64})


def after_a_join(job):
    table = pl.scan_parquet(job.input)
    joined = table.join(table.select(pl.col("id").reverse(), other="key"), on="id")
    return joined.with_columns(job.tripled("other")).sort("id")


QUERIES = {
    "column": lambda job: job.scored(),
    "filter": lambda job: pl.scan_parquet(job.input).filter(job.tripled() % 2 == 0),
    "in-memory frame": lambda job: job.rows.lazy().select(job.tripled(), k="key"),
    "beside a mean": lambda job: job.rows.lazy().select(job.tripled() - pl.mean("key")),
    "batches": on_batches,
    "frames": on_frames,
    "before a shuffle": lambda job: job.scored().group_by("key").agg(pl.sum("score")).sort("key"),
    "after a shuffle": after_a_join,
    "groups": lambda job: on_groups(job, False),
    "groups in order": lambda job: on_groups(job, True),
    "aggregation": in_agg,
    "from_map": from_items,
}


@pytest.mark.parametrize(("before", "after"), [(4, 2), (4, 7), (1, 3), (3, 1)])
@pytest.mark.parametrize("name", QUERIES)
def test_all_saved_work_is_used_on_other_ranks_and_order_is_kept(job, name, before, after):
    program = collecting(lambda: QUERIES[name](job))
    expected = QUERIES[name](job).collect()
    job.interrupt(program, before, strategy="shuffle")

    assert_frame_equal(job.resume(program, after, strategy="shuffle"), expected)
    # Each rank's last run was cut short, and a function of batches gets a sixteenth at once.
    assert 0 < job.calls <= MOST_CALLS
    assert job.leftovers() == []


@pytest.mark.parametrize("options", [{"settings": {"gather_bytes": 1}}, {"strategy": "spill"}])
@pytest.mark.parametrize("name", ["column", "frames", "after a shuffle", "groups in order"])
def test_a_table_that_does_not_fit_in_memory(job, name, options):
    def program(engine):
        QUERIES[name](job).sink_parquet(job.output, engine=engine)

    expected = QUERIES[name](job).collect()
    job.interrupt(program, **options)
    job.resume(program, **options)

    assert job.calls <= MOST_CALLS
    assert_frame_equal(pl.read_parquet(job.output), expected)


def test_the_work_of_several_attempts_adds_up(job):
    program = collecting(job.scored)
    job.interrupt(program, 2, after=150)
    job.interrupt(program, 5, after=150, resume=True)

    assert_frame_equal(job.resume(program, 3), job.expected)
    assert job.calls <= MOST_CALLS
    assert job.leftovers() == []


def test_after_a_fix_to_a_later_step_the_earlier_ones_are_reused(job):
    def broken(engine):
        inverse = pl.col("score").map_elements(lambda value: pow(value, -1), pl.Float64)
        job.scored().select(inverse).collect(engine=engine)

    def fixed():
        return job.scored().select("key", 1 / pl.col("score"))

    job.interrupt(broken, after=None)
    expected = fixed().collect()

    assert_frame_equal(job.resume(collecting(fixed)), expected)
    assert job.calls == 0
    assert job.leftovers() == []


@pytest.mark.parametrize("damage", ["flip", "cut", "swap"])
def test_a_damaged_piece_is_computed_again(job, damage, caplog):
    program = collecting(job.scored)
    job.interrupt(program, 1)
    first, second = sorted(job.pieces(), key=lambda each: each.stat().st_size)[-2:]
    content = bytearray(first.read_bytes())
    content[len(content) // 2] ^= 1
    contents = {"flip": content, "cut": content[:100], "swap": second.read_bytes()}
    first.write_bytes(contents[damage])
    (first.parent / ".unfinished.partial").write_bytes(b"ARROW1")

    assert_frame_equal(job.resume(program), job.expected)
    assert 0.2 * ROWS < job.calls <= MOST_CALLS
    assert "a checkpoint is damaged" in caplog.text


def test_a_piece_is_not_reused_for_other_rows(job):
    """Which rows a Python source gives cannot be told beforehand."""

    def program(engine):
        def read(*_options):
            yield pl.read_parquet(job.input)

        source = pl.io.plugins.register_io_source(read, schema=job.rows.schema)
        return source.with_columns(score=job.tripled()).collect(engine=engine)

    job.interrupt(program, 1, fallback="silent")
    rows = job.rows.with_columns(pl.col("id").replace(100, -1))
    rows.write_parquet(job.input)

    result = job.resume(program, 1, fallback="silent")
    assert_frame_equal(result, rows.with_columns(score=3 * pl.col("id")))
    assert job.calls <= MOST_CALLS


def test_a_query_that_runs_twice_is_two_queries(job):
    def program(engine):
        return [job.scored().collect(engine=engine) for _ in range(2)]

    job.run(program)
    assert job.calls == 2 * ROWS
    job.interrupt(program, after=ROWS + 100)
    results = job.resume(program)

    assert ROWS - 100 <= job.calls < ROWS
    for result in results:
        assert_frame_equal(result, job.expected)


def test_a_head_does_not_call_the_function_for_all_rows(job):
    head = job.run(collecting(lambda: job.scored().head(5)))
    assert_frame_equal(head, job.expected.head(5))
    assert job.calls < ROWS / 2


def test_pieces_are_private_arrow_files_of_the_computed_columns(job):
    job.interrupt(collecting(job.scored))
    for path in job.checkpoints.glob("*/**/*"):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    saved = pl.concat(map(pl.read_ipc, job.pieces()))
    assert saved.columns == ["score"]
    assert saved.height >= ROWS - MOST_CALLS


@pytest.mark.skipif(IS_POLARS_1, reason="it has no encryption")
@pytest.mark.parametrize("side", ["input", "output", "earlier query"])
def test_pieces_are_encrypted_where_the_querys_files_are(job, side):
    key, folder = os.urandom(16), str(job.folder)
    keys = {"encryption": pl.ParquetEncryptionProperties(footer_key=key)}
    unlock = {"decryption": pl.ParquetDecryptionProperties(footer_key=key)}
    job.rows.write_parquet(job.input, **({} if side == "output" else keys))

    def reveal(value):
        count_call(folder)
        return f"the secret of number {value}"

    def program(engine):
        table = pl.scan_parquet(job.input, **({} if side == "output" else unlock))
        if side == "earlier query":
            table = table.collect(engine=engine).lazy()
        rows = table.select(pl.col("id").map_elements(reveal, pl.String))
        rows.sink_parquet(job.output, engine=engine, **(keys if side == "output" else {}))

    job.interrupt(program)
    stored = b"".join(each.read_bytes() for each in job.checkpoints.rglob("*") if each.is_file())
    assert job.pieces()
    assert not any(each in stored for each in (b"secret of", b"ARROW1", key, key.hex().encode()))
    job.resume(program)
    assert job.calls <= MOST_CALLS
    result = pl.read_parquet(job.output, **(unlock if side == "output" else {}))
    assert result["id"].to_list() == [f"the secret of number {each}" for each in range(ROWS)]


def test_the_log_and_the_profile_say_what_was_reused(job, caplog):
    def program(engine):
        job.scored().collect(engine=engine)
        return engine.profiles()

    job.interrupt(program)
    with caplog.at_level(logging.INFO, "polars_spmd"):
        profile = job.resume(program)

    reused = f"reused the saved results for {ROWS - job.calls} of {ROWS} rows"
    assert reused in caplog.text
    assert "saved rows reused" in caplog.text  # In the summary, which progress shows too.
    assert profile["strategy"].str.contains(reused).any()


def test_a_scan_that_ends_early_is_an_error(job, monkeypatch):
    """Polars' `collect_batches` ends without one after a panic."""
    collect_batches = pl.LazyFrame.collect_batches
    monkeypatch.setattr(
        pl.LazyFrame,
        "collect_batches",
        lambda rows, **options: collect_batches(rows.head(7), **options),
    )
    with pytest.raises(spmd.SPMDError, match="gave 7 of its 400 rows"):
        job.run(
            lambda e: job.scored().sink_parquet(job.output, engine=e),
            1,
            settings={"gather_bytes": 1},
        )
    assert not job.output.exists()
