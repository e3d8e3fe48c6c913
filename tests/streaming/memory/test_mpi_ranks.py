from tests.support.mpi_launch import run_script


def test_an_exchange_of_over_two_gibibytes_passes_through_little_memory(tmp_path):
    source = f"""
        import polars_spmd as spmd
        import polars as pl

        chunk = pl.select(n=pl.int_range(1 << 20) // 4096)
        folder = {str(tmp_path)!r}
        with spmd.SPMDEngine(memory_limit="256MiB", spill_dir=folder, progress=False) as engine:
            # The chunks share their memory. All rows go from rank 1 to rank 0.
            rows = pl.concat([chunk] * 257, rechunk=False) if engine.rank else chunk.clear()
            assert engine.rank == 0 or rows.estimated_size() > 2**31
            mirrored = engine.partitioned(rows).reverse()
            result = mirrored.select(first=pl.first("n"), total=pl.sum("n")).collect(engine=engine)
        assert engine.rank == 1 or engine._runner.pool.statistics().spilled
        assert result.row(0) == (255, 257 * chunk["n"].sum())
        with open("/proc/self/status") as status:
            (peak,) = (int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        assert peak < 1 << 20, f"{{peak}} KiB"
    """
    assert run_script(source, 2, timeout=100).stderr == ""


def test_a_full_disk_on_one_rank_is_an_error_on_all(tmp_path):
    source = f"""
        import resource

        import polars_spmd as spmd
        import polars as pl
        import pytest
        from tests.streaming.memory.support import open_files, sales

        folder, rows = {str(tmp_path)!r}, sales(40_000)
        with spmd.SPMDEngine(memory_limit="2MiB", spill_dir=folder) as engine:
            table = engine.partitioned(rows)
            query = table.sort("key").with_row_index().select(pl.max("index", "note"))
            unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
            if engine.rank == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, unlimited[1]))
            with pytest.raises(spmd.SPMDError, match=f"spill file in {{folder}}.*spill_dir") as e:
                query.collect(engine=engine)
            assert "rank 1" in "".join(e.value.__notes__)
            assert not open_files(folder)
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
            assert query.collect(engine=engine)["index"].item() == 79_999
    """
    assert run_script(source, 2).stderr == ""
