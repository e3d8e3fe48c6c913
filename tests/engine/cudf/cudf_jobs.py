"""Programs for `mpirun -n 2`. Each prints one line of JSON on rank 0."""

import json
import sys

import polars as pl
import pytest

import polars_spmd as spmd


def without_a_device():
    """Everything is real, UCXX included, but for what `replace_the_device` names."""
    # Before `world`: MPI would load an older UCX.
    from cudf_polars import Translator
    from cudf_polars.engine import core
    from cudf_polars.streaming.actor_graph.collectives.common import reserve_op_id
    from rapidsmpf.communicator.ucxx import barrier
    from rapidsmpf.config import Options

    from polars_spmd.engine.cudf import internals
    from tests.engine.cudf import cudf_stand_ins

    def reserve():
        query = cudf_stand_ins.ROWS.sort("value")
        ir = Translator(query._ldf.visit(), pl.GPUEngine(executor="in-memory")).translate_ir()
        with core.ReserveOpIDs(ir) as id_map:
            return [op_id for ids in id_map.values() for op_id in ids]

    kernels = cudf_stand_ins.replace_the_device(pytest.MonkeyPatch())
    comm = spmd.world(timeout=60)
    found = {"fresh": reserve()}
    if comm.rank == 1:
        # Two earlier collectives overlapped on this rank, and the first ended first.
        first, second = reserve_op_id(), reserve_op_id()
        for step in (first.__enter__, second.__enter__):
            step()
        for held in (first, second):
            held.__exit__(None, None, None)
    found["own pool"] = reserve()
    with internals.leased_ids(comm):
        found["leased"] = reserve()

    if sys.argv[2] == "ucxx":
        with cudf_stand_ins.open_engine(comm.split(0, key=-comm.rank)) as engine:
            barrier(engine.comm)
            cudf_stand_ins.JOINED.collect(engine=engine)
            found["ucxx"] = [engine.comm.get_str().split("(")[0], engine.rank, engine.nranks]
            found["query"] = kernels.ids[engine.rank]["other"]

        def connect(comm):
            connected = internals.connect(comm, Options({}))
            comm.barrier()
            return connected.rank

        if comm.rank == 0:
            found["numbers"] = spmd.run_threads(connect, 5)
    return comm, found


def mpi_first():
    """MPI loads its UCX before rapidsmpf can. The second try gets past the check for a device."""
    from polars_spmd.engine.cudf import device

    comm = spmd.world(timeout=60)
    errors = {}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        with pytest.raises(spmd.SPMDError) as caught:
            spmd.cudf_engine()
        errors["no device"] = str(caught.value)
        monkeypatch.setattr(device, "activate", lambda: None)
        with pytest.raises(spmd.SPMDError) as caught:
            spmd.cudf_engine()
        errors["older UCX"] = str(caught.value)
    return comm, errors


def on_devices():
    with spmd.cudf_engine(allow_gpu_sharing=True, timeout=60) as engine:
        comm = spmd.world()
        scan = pl.scan_parquet(sys.argv[2])
        # In-memory frames are rank-local, so no rank can add these up without the other.
        own = pl.LazyFrame({"key": [0, 1], "value": [10**comm.rank, 2 * 10**comm.rank]})
        found = {"scanned": scan.collect(engine=engine).height}
        for name, table in {"files": scan, "frames": own}.items():
            query = table.group_by("key").agg(pl.col("value").sum())
            found[name] = query.collect(engine=engine).rows()
        return comm, found


if __name__ == "__main__":
    world, own = globals()[sys.argv[1]]()
    everyone = world.gather(own)
    if world.rank == 0:
        print(json.dumps(everyone))
