"""Each test costs the start of a worker, so most check several things."""

import os

import polars as pl
import pytest
from polars.io.plugins import register_io_source
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.collectives.bootstrap import launch
from polars_spmd.engine.remote import worker_pool
from polars_spmd.engine.remote.effects import BatchDelivery
from tests.engine.remote.support import (
    die,
    gated,
    hidden_files,
    kill_at,
    on_worker,
    wait_until,
    workers_of,
)

SENDING = "polars_spmd.collectives.algorithms.all_to_all:AllToAll.send"
KEYS = ("aws_access_key_id", "aws_secret_access_key")
WRITER = "polars_spmd.streaming.storage.writer:Writer"
PARTICIPANT = "polars_spmd.streaming.storage.local_participant:LocalParticipant"


def communicator_of(engine):
    return on_worker(engine, 0, lambda rank: repr(rank._runner.comm))


def test_workers_must_have_the_drivers_runtime(engine, monkeypatch):
    hosts = engine._pool._hosts
    monkeypatch.setattr(launch, "_versions", lambda: hosts[0].versions.replace("rt32", "rt64"))
    with pytest.raises(spmd.CollectiveMismatchError, match=r"driver has .* rt64 and rank 0 .*rt32"):
        worker_pool._compare_versions(hosts)


def test_death_in_a_shuffle(engine, table, rows, tmp_path):
    """Beside it run a query on the driver's rows, and results are held on the ranks."""
    everywhere = table.execute(engine=engine)
    on_rank_0 = rows.head(10).lazy().execute(engine=engine)
    beside = gated(rows.lazy(), tmp_path).collect(engine=engine, background=True)
    wait_until((tmp_path / "reached").exists)
    before, old_communicator = workers_of(engine), communicator_of(engine)
    kill_at(engine, 1, SENDING, call=2)

    query = table.group_by("key").agg("id").sort("key")
    assert_frame_equal(query.collect(engine=engine), query.collect())

    assert [old == new for old, new in zip(before, workers_of(engine), strict=True)] == [1, 0, 1]
    assert communicator_of(engine) != old_communicator
    # The replacement hashes text as the others do.
    assert len({on_worker(engine, at, lambda _: hash("text")) for at in range(3)}) == 1
    (tmp_path / "open").touch()
    assert_frame_equal(beside.fetch_blocking(), rows)
    assert_frame_equal(on_rank_0.lazy().collect(engine=engine), rows.head(10))
    assert_frame_equal(everywhere.lazy().collect(engine=engine), rows)


@pytest.mark.parametrize(
    ("rank", "where", "call"),
    [
        pytest.param(
            2, "polars_spmd.streaming.sinks.partitioned:PartitionedSink.vote", 1, id="written"
        ),
        pytest.param(0, "polars_spmd.streaming.sinks.staged:StagedSink.prepare", 1, id="staged"),
        pytest.param(0, f"{WRITER}.commit", 1, id="prepared"),
        pytest.param(0, f"{PARTICIPANT}.install", 1, id="half committed"),
        pytest.param(
            0,
            "polars_spmd.engine.remote.driver_channel:DriverChannel.on_success",
            1,
            id="committed",
        ),
        pytest.param(0, f"{WRITER}.end", 1, id="announced"),
        pytest.param(
            1, "polars_spmd.engine.remote.driver_channel:DriverChannel.finish", 1, id="ended"
        ),
    ],
)
def test_a_sink_over_its_own_input_takes_effect_once(engine, rows, tmp_path, rank, where, call):
    folder, reports = tmp_path / "parts", []
    rows.lazy().sink_parquet(pl.PartitionBy(folder, max_rows_per_file=6000))
    victim = kill_at(engine, rank, where, call)

    query = pl.scan_parquet(folder).with_columns(pl.col("id") + 1)
    target = pl.PartitionBy(folder, max_rows_per_file=20_000)
    query.sink_parquet(target, sinked_paths_callback=reports.append, engine=engine)

    assert_frame_equal(pl.read_parquet(folder), rows.with_columns(pl.col("id") + 1))
    assert (len(reports), hidden_files(tmp_path)) == (1, [])
    assert pl.scan_parquet(folder).select(pl.len()).collect(engine=engine).item() == len(rows)
    assert workers_of(engine)[rank] != victim


def test_an_upload_takes_effect_once(engine, rows, bucket):
    keys = {name: bucket.access["storage_options"].pop(name) for name in KEYS}
    access = bucket.access | {"credential_provider": lambda: (keys, None)}
    target = pl.PartitionBy(f"{bucket.url}/t/", max_rows_per_file=20_000)
    rows.lazy().sink_parquet(target, **access)
    kill_at(engine, 0, "polars_spmd.streaming.storage.object_participant:ObjectParticipant.unmark")

    query = pl.scan_parquet(f"{bucket.url}/t/", **access).with_columns(pl.col("id") + 1)
    query.sink_parquet(target, engine=engine, **access)

    found = pl.concat(map(pl.read_parquet, bucket.contents().values()))
    assert_frame_equal(found, rows.with_columns(pl.col("id") + 1))


def test_batches_go_on_where_they_stopped(engine, table, rows):
    victim = kill_at(
        engine, 0, "polars_spmd.engine.remote.driver_channel:DriverChannel.call", call=3
    )
    batches = []
    table.sink_batches(batches.append, chunk_size=4000, engine=engine)
    assert_frame_equal(pl.concat(batches), rows)
    assert workers_of(engine)[0] != victim


@pytest.mark.parametrize("rerun", [[[3, 1, 2]], [[1]]])
def test_a_rerun_that_starts_with_other_rows_is_refused(rerun):
    taken = []
    delivery = BatchDelivery(lambda batch: taken.append(batch.height()))
    delivery.take(pl.DataFrame({"a": [1, 2]}))
    delivery.restart()

    def run_again():
        for values in rerun:
            delivery.take(pl.DataFrame({"a": values}))
        delivery.finish()

    with pytest.raises(spmd.RankLostError, match="after 2 rows had been handed out"):
        run_again()
    assert taken == [2]


def test_output_that_cannot_be_taken_back_is_not_repeated(engine, table):
    kill_at(engine, 0, "polars_spmd.streaming.sinks.single_file:FileSink.vote")
    with pytest.raises(spmd.RankLostError, match="cannot be taken back"):
        table.sink_csv(os.devnull, lazy=True).collect(engine=engine)


@pytest.mark.filterwarnings("ignore::polars_spmd.FallbackWarning")
def test_a_python_source_that_has_begun_is_not_read_again(engine, tmp_path):
    for number in range(10):
        (tmp_path / f"{number}.message").touch()

    def drain(*_options):
        for message in sorted(tmp_path.glob("*.message")):
            message.unlink()
            yield pl.DataFrame({"n": [int(message.stem)] * 1000})
            if message.stem == "5":
                die()

    query = register_io_source(drain, schema=lambda: pl.Schema({"n": pl.Int64}))
    kill_at(engine, 1, "polars_spmd.engine.remote.unpacking._load_functions")
    # That death comes before the source has begun, so the first attempt is repeated.
    with pytest.raises(spmd.RankLostError, match=r"rank 0 was lost.*Python source had begun"):
        query.collect(engine=engine)
    assert query.collect(engine=engine)["n"].unique().sort().to_list() == [6, 7, 8, 9]


def test_a_query_that_keeps_killing_is_given_up(engine, table, tmp_path, monkeypatch):
    def fatal(ids):
        if 0 in ids:
            with open(tmp_path / "deaths", "a") as deaths:
                deaths.write("x")
            die()
        return ids

    monkeypatch.setattr("polars_spmd.engine.remote.query.ATTEMPTS", 2)
    (tmp_path / "out.csv").write_text("earlier")
    query = table.select(pl.col("id").map_batches(fatal, pl.Int64, is_elementwise=True))
    with pytest.raises(spmd.RankLostError, match=r"rank 0 was lost.*all 2 attempts"):
        query.sink_csv(tmp_path / "out.csv", engine=engine)

    assert {f.name: f.read_text() for f in tmp_path.iterdir()} == {
        "deaths": "xx",
        "out.csv": "earlier",
    }
    assert table.collect(engine=engine).height == 30_000
