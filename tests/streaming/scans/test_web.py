"""Scans of a web server on loopback."""

import subprocess
import sys

import polars as pl
import pytest

import polars_spmd as spmd
from tests.streaming.scans.support import shares, table
from tests.streaming.sinks.support import during_the_query
from tests.support.ranks import on_ranks

# In a process of its own, since Polars holds the GIL during some of its requests.
SERVER = """
import sys
from werkzeug import Request, serving, utils

@Request.application
def serve(request):
    assert request.args["token"] == "secret"
    return utils.send_file(sys.argv[1], request.environ, conditional=True)

server = serving.make_server("127.0.0.1", 0, serve, threaded=True)
print(server.port, flush=True)
server.serve_forever()
"""


def test_a_file_that_changes_during_the_query(tmp_path, monkeypatch):
    table(30).write_parquet(path := tmp_path / "in.parquet")
    table(30, 1).write_parquet(tmp_path / "new")
    command = [sys.executable, "-c", SERVER, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            port = int(server.stdout.readline())
            scan = pl.scan_parquet(f"http://127.0.0.1:{port}/in.parquet?token=secret")
            shares(scan)
            during_the_query(monkeypatch, lambda: (tmp_path / "new").replace(path))
            with pytest.raises(spmd.SPMDError, match=r"in\.parquet\?\*\*\* was changed"):
                on_ranks(lambda e: scan.collect(engine=e))
        finally:
            server.kill()
