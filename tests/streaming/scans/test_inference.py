"""What Polars infers from the start of a CSV file, or of its own chunks, when ranks cut it."""

import polars as pl
import pytest

from tests.streaming.scans.support import assert_spread, shares

pytestmark = pytest.mark.filterwarnings("ignore:CSV malformed")


def text(line, header=""):
    return (header + "".join(f"{line(row)}\n" for row in range(30_000))).encode()


@pytest.mark.parametrize("strays", [(0, 500), (12_000, 25_000)])
def test_a_file_with_stray_quotes_is_read_whole(strays):
    data = text(lambda row: f'{row},5" pipe' if row in strays else f"{row},valve", "id,name\n")
    assert len(pl.concat(shares(pl.scan_csv(data, ignore_errors=True), 3, "unforced"))) == 30_000


def test_proper_quotes_leave_it_cut():
    data = text(lambda row: f'"{row}","5"" pipe,\n"\r\n# 5" pipe', '\ufeff"id",name\n')
    assert_spread(pl.scan_csv(data, ignore_errors=True, comment_prefix="#"))


@pytest.mark.parametrize(
    "options", [{"infer_schema_length": None}, {"truncate_ragged_lines": True}], ids=str
)
def test_a_late_row_with_one_more_field_and_no_header(options):
    data = text(lambda row: f"{row},x,y" if row == 17_000 else f"{row},x")
    shares(pl.scan_csv(data, has_header=False, **options), 3, "unforced")


def test_dates_whose_spelling_changes():
    data = text(lambda row: f"{row},{'2020-01-02' if row < 17_000 else '03/04/2021'}", "id,day\n")
    scan = pl.scan_csv(data, try_parse_dates=True, ignore_errors=True)
    shares(scan, 3, "unforced")
    assert_spread(scan.select("id"))
