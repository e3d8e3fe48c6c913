"""Ranks that do not all see the table's folder."""

import os

import pytest

from tests.streaming.lakehouse.support import FORMATS, numbered, upserted
from tests.support.mpi_launch import run_script

SCRIPT = """
    import ctypes, os, sys
    from pathlib import Path

    # Before any thread starts: the other ranks get an empty folder in place of the tables'.
    if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) != "0":
        libc, new_namespace, private = ctypes.CDLL(None), 0x20000, 0x44000
        assert libc.unshare(new_namespace) == libc.mount(b"none", b"/", None, private, None) == 0
        assert libc.mount(b"tmpfs", FOLDER.encode(), b"tmpfs", 0, None) == 0

    import pytest
    import polars_spmd as spmd
    from tests.streaming.lakehouse.support import FORMATS, numbered, spread
    from tests.support.ranks import forced_engine

    for name, kind in FORMATS.items():
        Path(FOLDER, name).mkdir(exist_ok=True)
        table = kind(Path(FOLDER, name))
        if name == "iceberg":  # As a catalog that is a service would give it.
            loaded = table.load() if spmd.world().rank == 0 else None
            parts = spmd.world().broadcast(loaded and (loaded.metadata, loaded.metadata_location))
            from pyiceberg.io import load_file_io
            from pyiceberg.table import Table
            loaded = Table(("space", "table"), *parts, load_file_io(), table.catalog)
            table.load = lambda: loaded
        with forced_engine(spmd.world()) as engine:
            with pytest.raises(spmd.FallbackError, match="rank 1 does not see the folder"):
                table.append(engine, spread(engine, numbered(9, 20)))
        with forced_engine(spmd.world(), fallback="warn") as engine:
            with pytest.warns(spmd.FallbackWarning, match="Rank 0 runs it alone"):
                table.append(engine, spread(engine, numbered(9, 20)))
            with pytest.warns(spmd.FallbackWarning, match="upsert"):
                table.upsert(engine, spread(engine, numbered(15, 30, 1)))
        assert spmd.world().rank == 0 or not table.folder.exists()
"""


@pytest.mark.mpi
@pytest.mark.skipif(os.geteuid() != 0, reason="a mount namespace needs root")
def test_rank_0_writes_all_rows_as_a_fallback(tmp_path):
    tables = []
    for name, kind in FORMATS.items():
        (tmp_path / name).mkdir()
        tables.append(kind(tmp_path / name).create(numbered(0, 9), "part"))
    run_script(f"\n    FOLDER = {str(tmp_path)!r}{SCRIPT}", 2)
    for table in tables:
        table.check(upserted(numbered(0, 20), numbered(15, 30, 1)))
        assert table.commits() == 3
