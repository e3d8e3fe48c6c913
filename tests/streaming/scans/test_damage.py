"""An error from a damaged file names that file."""

import polars as pl
import pytest

from polars_spmd.streaming.scans.damage import READ_ERRORS
from tests.streaming.scans.support import table
from tests.support.ranks import on_ranks

DAMAGE = {
    "cut short": lambda data: data[: len(data) // 2],
    "overwritten": lambda data: (
        data[:60] + b"\xff" * (len(data) // 2) + data[60:][len(data) // 2 :]
    ),
    "garbage": lambda data: b"\x1f\x8b" + b"\xff" * 99,
}


def contents(kind, tmp_path):
    getattr(table(300), f"write_{kind}")(tmp_path / "model")
    return (tmp_path / "model").read_bytes()


def scan_with_damage(folder, kind, data, damage, at, files):
    folder.mkdir()
    for number in range(files):
        (folder / f"{number:03}.{kind}").write_bytes(DAMAGE[damage](data) if number == at else data)
    return getattr(pl, f"scan_{kind}")(folder / f"*.{kind}")


def errors_of(queries):
    def work(engine):
        found = []
        for query in queries:
            with pytest.raises(READ_ERRORS) as caught:
                query.collect(engine=engine)
            found.append(caught.value)
        return found

    return zip(*on_ranks(work, 3, "unforced"), strict=True)


def test_one_of_500_files_is_named(tmp_path):
    data = contents("parquet", tmp_path)
    scan = scan_with_damage(tmp_path / "all", "parquet", data, "overwritten", 217, 500)
    (errors,) = errors_of([scan.group_by("name").agg(pl.all().sum())])
    for error in errors:
        assert isinstance(error, pl.exceptions.ComputeError)
        assert f"This is in the file {tmp_path}/all/217.parquet." in str(error)


@pytest.mark.parametrize("kind", ["parquet", "ipc", "csv", "ndjson"])
def test_the_file_is_named_at_planning_and_while_reading(kind, tmp_path):
    data = contents(kind, tmp_path)
    # A CSV file that is cut short is a shorter one.
    cases = [("garbage", 0), ("overwritten", 17), ("garbage" if kind == "csv" else "cut short", 19)]
    scans = [scan_with_damage(tmp_path / str(at), kind, data, how, at, 20) for how, at in cases]
    for (_, at), errors in zip(cases, errors_of(scans), strict=True):
        assert all(f"{at}/{at:03}.{kind}" in str(error) for error in errors)


def test_a_buffer_is_named_and_no_file_is_blamed_for_the_querys_own_error(tmp_path):
    data = contents("parquet", tmp_path)
    damaged = pl.scan_parquet([data, data, DAMAGE["cut short"](data)])
    faulty = pl.scan_parquet(tmp_path / "model").select(pl.col("name").str.json_decode(pl.Int8))
    of_buffer, of_query = errors_of([damaged, faulty])
    assert "buffer 2" in str(of_buffer[0])
    assert "model" not in str(of_query[0])
