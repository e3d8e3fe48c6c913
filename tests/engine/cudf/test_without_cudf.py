import sys

import pytest

import polars_spmd as spmd


def test_cudf_engine_names_the_missing_extra_on_all_ranks(monkeypatch):
    def program(comm):
        with pytest.raises(spmd.SPMDError, match=r"install 'polars-spmd\[gpu\]'"):
            spmd.cudf_engine(comm)
        return comm.allgather(comm.rank)

    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert spmd.run_threads(program, 2) == [[0, 1]] * 2
