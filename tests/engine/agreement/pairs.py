"""Pairs of queries that differ in exactly one thing, to be started at once in opposite orders."""

import contextlib
import datetime as dt
import http.server
import threading
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd

A = pl.col("a")
FRAME = pl.DataFrame({"a": range(100)})


class Inputs(NamedTuple):
    """The same on all ranks."""

    folder: object
    url: str


class Pair(NamedTuple):
    # From the inputs, and 0 or 1.
    query: Callable[[Inputs, int], pl.LazyFrame]
    # Whether a plan cannot tell them apart, so that each needs a scope's name.
    needs_name: bool = False


def _open_file(inputs, which):
    with (inputs.folder / f"{which}.csv").open("rb") as file:
        return pl.scan_csv(file)


def _at_noon(zone):
    return FRAME.lazy().select(A, pl.lit(dt.datetime(2020, 1, 1, 12, tzinfo=zone)).dt.epoch())


PAIRS = {
    "row order": Pair(lambda _, n: (FRAME.reverse() if n else FRAME).lazy().head(1)),
    "row order under a window": Pair(lambda _, n: FRAME[:: 1 - 2 * n].lazy().select(A.cum_sum())),
    "one value": Pair(lambda _, n: FRAME.with_columns(A.replace(50, 50 + n)).lazy().sum()),
    "sign of a zero": Pair(lambda _, n: pl.LazyFrame({"a": [[0.0, -0.0][n]]}).select(1 / A)),
    "seed": Pair(lambda _, n: FRAME.lazy().select(A.hash(n))),
    "time zone": Pair(lambda _, n: _at_noon(ZoneInfo(["Asia/Tokyo", "Europe/Oslo"][n]))),
    "file": Pair(lambda inputs, n: pl.scan_csv(inputs.folder / f"{n}.csv")),
    "bytes": Pair(lambda _, n: pl.scan_csv(b"a\n" + b"1\n" * 99 + b"%d\n" % n)),
    "URL parameter": Pair(lambda inputs, n: pl.scan_csv(f"{inputs.url}?st={n}")),
    "parameter of a signed URL": Pair(
        lambda inputs, n: pl.scan_csv(f"{inputs.url}?x-amz-meta={n}&X-Amz-Signature=9")
    ),
    "signature": Pair(lambda inputs, n: pl.scan_csv(f"{inputs.url}?sig={n}&sv=9"), True),
    "captured value": Pair(
        lambda _, n: FRAME.lazy().select(A.map_elements(lambda x: max(x, n), pl.Int64)), True
    ),
    "Python source": Pair(lambda _, n: pl.defer(lambda: FRAME[n:], schema=FRAME.schema), True),
    "open file": Pair(_open_file, True),
}


def run(engine, inputs, name, which):
    """Off the owner. Each must get its own answer."""
    query = PAIRS[name].query(inputs, which)
    scope = spmd.collective_id_scope(engine.comm, f"{name} {which}")
    with scope if PAIRS[name].needs_name else contextlib.nullcontext():
        result = query.collect(engine=engine)
    assert_frame_equal(result, query.collect())


def run_without_a_name(engine, query):
    with pytest.raises(spmd.ScopeError, match="collective_id_scope"):
        query.collect(engine=engine)


class _Handler(http.server.BaseHTTPRequestHandler):
    """Serves a CSV that holds the value of the URL's first parameter."""

    def do_HEAD(self):
        body = f"a\n{parse_qsl(urlsplit(self.path).query)[0][1]}\n".encode()
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", len(body))
        self.send_header("Content-Range", f"bytes 0-{len(body) - 1}/{len(body)}")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder):
    for which in (0, 1):
        FRAME.with_columns(A + which).write_csv(folder / f"{which}.csv")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield Inputs(folder, f"http://127.0.0.1:{server.server_port}/rows.csv")
        finally:
            server.shutdown()
