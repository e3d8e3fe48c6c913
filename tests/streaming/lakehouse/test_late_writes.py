"""Polars may write on after it has raised, and must not bring a failed write's folder back."""

import os

import polars as pl
import pytest

from tests.streaming.lakehouse.support import Delta, Iceberg
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_a_write_after_the_failure_leaves_nothing_in_the_table(kind, tmp_path, monkeypatch):
    def noting(parts, folder, **options):
        folders.append(folder)
        original(parts, folder, **options)

    table = kind(tmp_path)
    table.create(pl.DataFrame({"id": [1]}))
    before, folders, original = set(table.folder.rglob("*")), [], pl.PartitionBy.__init__
    monkeypatch.setattr(pl.PartitionBy, "__init__", noting)
    failing = pl.LazyFrame({"id": ["no number"]}).cast(pl.Int64)
    with pytest.raises(pl.exceptions.InvalidOperationError):
        on_ranks(lambda engine: table.append(engine, failing), 1)

    with pytest.raises(NotADirectoryError):
        os.makedirs(f"{folders[0]}/late")
    assert set(table.folder.rglob("*")) == before
