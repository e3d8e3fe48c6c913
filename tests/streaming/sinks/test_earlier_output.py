"""What a partitioned sink removes, keeps and refuses."""

from datetime import date

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.streaming.sinks.support import TABLE, contents, fails_cleanly, sink, spread
from tests.support.ranks import cut, on_ranks

ORDERS = pl.DataFrame({"n": range(20), "status": ["open", "done"] * 10})
CLOSED = {"status": pl.lit("done")}


def day(number, rows=TABLE):
    return rows.select("n", day=pl.lit(number, pl.Int64))


@pytest.mark.parametrize("name", ["20250101", "deadbeef", "00000009"])
@pytest.mark.parametrize(("key", "folder"), [(None, "."), ("day", "."), ("day", "day=1")])
def test_a_name_that_only_looks_like_a_part_number_is_kept(tmp_path, name, key, folder):
    day(1).lazy().sink_parquet(pl.PartitionBy(tmp_path, key=key, max_rows_per_file=4))
    TABLE.write_parquet(mine := tmp_path / folder / f"{name}.parquet")
    sink("sink_parquet", pl.PartitionBy(tmp_path, key=key, max_rows_per_file=9), day(1).head(3))
    assert_frame_equal(pl.read_parquet(mine, hive_partitioning=False), TABLE)
    assert sorted(path.stem for path in tmp_path.rglob("*.parquet")) == ["00000000", name]


def test_a_file_after_a_gap_is_not_replaced(tmp_path):
    TABLE.write_parquet(tmp_path / "00000001.parquet")
    target = pl.PartitionBy(tmp_path, max_rows_per_file=5)
    fails_cleanly(
        tmp_path, lambda e: spread(e).sink_parquet(target, engine=e), FileExistsError, "00000001"
    )


@pytest.mark.parametrize("way", ["folder", "glob", "file URL", "link", "SQL", "frame"])
def test_an_input_would_stay_beside_the_output(tmp_path, way):
    (base := tmp_path / "t").mkdir()
    TABLE.write_parquet(base / "part-0.parquet")
    (tmp_path / "link").symlink_to(base)
    paths = {"glob": base / "*.parquet", "file URL": f"{base.as_uri()}/", "link": tmp_path / "link"}
    scan = pl.scan_parquet(paths.get(way, base))
    scan = scan.collect().lazy() if way == "frame" else scan
    scan = scan.sql("select * from self") if way == "SQL" else scan
    target = pl.PartitionBy(base, max_rows_per_file=5)
    fails_cleanly(
        tmp_path, lambda e: scan.sink_parquet(target, engine=e), FileExistsError, "part-0.parquet"
    )


def test_an_input_of_another_format_may_stay(tmp_path):
    TABLE.write_csv(tmp_path / "raw.csv")
    target = pl.PartitionBy(tmp_path, max_rows_per_file=20)
    on_ranks(lambda engine: pl.scan_csv(tmp_path / "raw.csv").sink_parquet(target, engine=engine))
    assert_frame_equal(pl.read_parquet(tmp_path / "*.parquet"), TABLE)


@pytest.mark.parametrize("kind", ["parquet", "ipc", "csv", "ndjson"])
def test_a_daily_load_replaces_its_partitions_and_keeps_the_others(tmp_path, kind):
    target = pl.PartitionBy(tmp_path, key="day", max_rows_per_file=3)
    for rows in (day(1), day(2), day(2, TABLE.head(4)), day(2), day(3, TABLE.clear())):
        sink(f"sink_{kind}", target, rows)
    found = getattr(pl, f"scan_{kind}")(tmp_path / "*" / "*").collect()
    assert_frame_equal(found, pl.concat([day(1), day(2)]), check_dtypes=False)


def test_a_load_may_update_one_partition_or_skip_rows_that_are_there(tmp_path):
    target = pl.PartitionBy(tmp_path, key="day")
    sink("sink_parquet", target, pl.concat([day(1), day(2)]))

    def work(engine):
        table = pl.scan_parquet(tmp_path)
        table.filter(day=2).with_columns(pl.col("n") + 5).sink_parquet(target, engine=engine)
        third = day(3).with_columns(pl.col("n") + 10).lazy()
        third.join(table, on="n", how="anti").sink_parquet(target, engine=engine)

    on_ranks(work)
    ranges = pl.read_parquet(tmp_path).group_by("day").agg(pl.min("n"), pl.len())
    assert ranges.sort("day").rows() == [(1, 0, 20), (2, 5, 20), (3, 25, 5)]


ROUTES = {
    "scan": lambda engine, base: pl.scan_parquet(base),
    "execute": lambda engine, base: pl.scan_parquet(base).execute(engine=engine).lazy(),
    "execute twice": lambda engine, base: (
        ROUTES["execute"](engine, base).execute(engine=engine).lazy()
    ),
    "partitioned scans": lambda engine, base: engine.partitioned(
        pl.scan_parquet(base / ["status=done", "status=done", "status=open"][engine.rank]).head(
            10 * bool(engine.rank)
        )
    ),
    "collect_local": lambda engine, base: engine.partitioned(
        engine.collect_local(pl.scan_parquet(base))
    ),
    "partitioned frames": lambda engine, base: engine.partitioned(
        cut(pl.read_parquet(base), 3, 0)[engine.rank]
    ),
    "a frame without one row": lambda engine, base: pl.read_parquet(base).tail(-1).lazy(),
    "frame": lambda engine, base: pl.read_parquet(base).lazy(),
}


@pytest.mark.parametrize("route", ROUTES)
def test_rows_that_leave_their_partition_would_be_there_twice(tmp_path, route):
    ORDERS.lazy().sink_parquet(target := pl.PartitionBy(tmp_path, key="status"))

    def write(engine):
        ROUTES[route](engine, tmp_path).with_columns(**CLOSED).sink_parquet(target, engine=engine)

    fails_cleanly(tmp_path, write, FileExistsError, "status=open.* twice")


@pytest.mark.parametrize("route", ["frame", "a frame without one row", "partitioned frames"])
@pytest.mark.parametrize("key", [["status"], ["year", "status"]])
def test_a_table_that_moves_into_a_new_partition_would_be_there_twice(tmp_path, route, key):
    ORDERS.lazy().with_columns(year=2025).sink_parquet(target := pl.PartitionBy(tmp_path, key=key))

    def write(engine):
        rows = ROUTES[route](engine, tmp_path).with_columns(status=pl.lit("archived"))
        rows.sink_parquet(target, engine=engine)

    fails_cleanly(tmp_path, write, FileExistsError, "status=done.* twice")


def test_daily_snapshots_may_hold_the_same_rows(tmp_path):
    target = pl.PartitionBy(tmp_path, key=["day", "status"])
    days = [ORDERS.with_columns(day=number) for number in (1, 2, 3)]
    days[1][0, "status"] = "lost"
    for rows in days:
        sink("sink_parquet", target, rows)
    found = pl.read_parquet(tmp_path).sort("day", "n")
    assert_frame_equal(found, pl.concat(days), check_dtypes=False)


def test_a_daily_load_may_bring_some_earlier_rows_again(tmp_path):
    days = [day(1, TABLE.head(10)), day(2, TABLE.tail(10)), day(3, TABLE.slice(2, 16))]
    for rows in days:
        sink("sink_parquet", pl.PartitionBy(tmp_path, key="day"), rows)
    assert_frame_equal(pl.read_parquet(tmp_path), pl.concat(days))


@pytest.mark.parametrize(
    ("method", "rows", "message"),
    [
        ("sink_parquet", day(2).cast({"n": pl.String}), "column 'n'"),
        ("sink_parquet", day(2).with_columns(more=1), "column 'more'"),
        ("sink_csv", day(2), "could not be read as one table"),
    ],
)
def test_a_partition_that_could_not_be_read_with_the_others(tmp_path, method, rows, message):
    day(1).lazy().sink_parquet(target := pl.PartitionBy(tmp_path, key="day"))
    fails_cleanly(
        tmp_path,
        lambda engine: getattr(spread(engine, rows), method)(target, engine=engine),
        FileExistsError,
        message,
    )


def test_a_provider_may_load_day_by_day_but_not_beside_polars_own_parts(tmp_path):
    def load(number):
        rows = TABLE.with_columns(day=date(2025, 1, number))
        named = {"file_path_provider": lambda part: f"{part.partition_keys.item()}.csv"}
        sink("sink_csv", pl.PartitionBy(tmp_path, key="day", **named), rows)

    load(1)
    with pytest.warns(UserWarning, match="2025-01-01.csv"):
        load(2)
    assert pl.read_csv(tmp_path / "*.csv").height == 40
    TABLE.write_csv(tmp_path / "00000000.csv")
    with pytest.raises(FileExistsError, match=r"00000000\.csv"):
        load(3)


def test_a_link_to_a_partition_is_no_second_copy(tmp_path):
    day(1).lazy().sink_parquet(target := pl.PartitionBy(tmp_path, key="day"))
    (tmp_path / "latest").symlink_to("day=1")
    query = pl.scan_parquet(tmp_path / "day=*/*.parquet").head(3)
    on_ranks(lambda engine: query.sink_parquet(target, engine=engine))
    assert pl.read_parquet(tmp_path / "latest/*.parquet").height == 3


def test_two_sinks_of_a_query_may_share_a_table_but_not_a_file(tmp_path):
    def write(engine, *days):
        target = pl.PartitionBy(tmp_path, key="day")
        sinks = [spread(engine, day(n)).sink_parquet(target, lazy=True) for n in days]
        pl.collect_all(sinks, engine=engine)

    fails_cleanly(tmp_path, lambda engine: write(engine, 1, 1), ValueError, "two sinks")
    on_ranks(lambda engine: write(engine, 1, 2))
    assert_frame_equal(pl.read_parquet(tmp_path), pl.concat([day(1), day(2)]))


@pytest.mark.parametrize("name", ["a[1]", "st*r", "wh?t"])
def test_a_base_path_is_no_pattern(tmp_path, name):
    for base in (tmp_path / name, (tmp_path / "url").as_uri() + f"/{name}"):
        sink("sink_csv", pl.PartitionBy(base, max_rows_per_file=1))
        sink("sink_csv", pl.PartitionBy(base, max_rows_per_file=5), TABLE.head(2))
    files = [path for path, content in contents(tmp_path).items() if content]
    assert sorted(files) == sorted(f"{above}{name}/00000000.csv" for above in ("", "url/"))
