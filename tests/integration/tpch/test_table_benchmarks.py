"""The benchmarks of tables run to their end on tiny data."""

import pytest

from benchmarks.lakehouse import planning, scans
from benchmarks.lakehouse.data import FORMATS, make_tables
from benchmarks.ranks import Ranks

pytestmark = [pytest.mark.mpi, pytest.mark.timeout(120)]


def test_scans(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.lakehouse.data.ensure_dataset", lambda _: dataset)
    make_tables(tmp_path, dataset.scale, 1)
    times = Ranks(2, 90).call(scans.measure, [tmp_path, dataset.scale, 1, ["q03"]])[0]
    assert {kind for _, kind in times} == {*FORMATS}


def test_planning(tmp_path):
    metadata = planning.make_tables(folder := tmp_path / "table", 20)
    assert len(Ranks(2, 90).call(planning.measure, [folder, metadata])[0]) == 2
