"""Replaces the parts of cudf-polars' streaming engine that need a device, and nothing else.

Translation, lowering, `ReserveOpIDs` and the engine's own code all run. In place of the kernels, a
query returns no rows and records the IDs that it was given.
"""

from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock
from uuid import uuid4

import polars as pl
from cudf_polars import callback
from cudf_polars.engine import core, spmd
from cudf_polars.engine.hardware_binding import HardwareBindingPolicy
from cudf_polars.utils import config
from rapidsmpf.progress_thread import ProgressThread
from rapidsmpf.statistics import Statistics

import polars_spmd
from polars_spmd.engine.cudf import device, internals

ROWS = pl.LazyFrame({"key": [1, 2, 1], "value": [1, 2, 3]})
GROUPED = ROWS.group_by("key").agg(total=pl.col("value").sum())
JOINED = ROWS.join(ROWS.select("key", other="value"), on="key").sort("other")


def open_engine(comm=None, **options):
    # Binding would pin the test process to some cores for good.
    unbound = HardwareBindingPolicy(enabled=False)
    return polars_spmd.cudf_engine(comm, hardware_binding=unbound, **options)


class Kernels:
    def __init__(self):
        # For each rank and the last column of a query, the IDs of its latest run.
        self.ids = defaultdict(dict)
        self.while_running = lambda rank, column: None

    def __call__(self, ctx, comm, ir, ir_context, partition_info, options, stats, id_map):
        column = next(reversed(ir.schema), "a sink")
        self.ids[comm.rank][column] = [op_id for ids in id_map.values() for op_id in ids]
        self.while_running(comm.rank, column)
        schema = {name: dtype.polars_type for name, dtype in ir.schema.items()}
        return SimpleNamespace(to_polars=lambda: pl.DataFrame(schema=schema)), []


def replace_the_device(monkeypatch):
    def all_gather_host_data(comm, br, op_id, data):
        op_ids, gathered = zip(*internals._LEASING_COMM.get().allgather((op_id, data)), strict=True)
        assert set(op_ids) == {op_id}
        return list(gathered)

    def cluster_info():
        return core.ClusterInfo(0, "host", None, uuid4().hex, 1 << 34)

    kernels = Kernels()
    monkeypatch.setattr(device, "_visible_devices", lambda: ["0"])
    monkeypatch.setattr(device, "activate", lambda: None)
    monkeypatch.setattr(config, "get_total_device_memory", lambda: 1 << 34)
    monkeypatch.setattr(config.MemoryResourceConfig, "create_memory_resource", lambda self: None)
    monkeypatch.setattr(core.ClusterInfo, "local", cluster_info)
    monkeypatch.setattr(callback, "set_device", nullcontext)
    monkeypatch.setattr(callback, "set_memory_resource", lambda *args: nullcontext())
    monkeypatch.setattr(spmd, "set_memory_resource", nullcontext)
    monkeypatch.setattr(spmd, "Context", MagicMock())
    monkeypatch.setattr(spmd, "configure_kvikio", MagicMock())
    for module in (core, spmd):
        monkeypatch.setattr(module, "all_gather_host_data", all_gather_host_data)
    monkeypatch.setattr(core, "execute_ir_on_rank", kernels)
    return kernels


def replace_ucxx(monkeypatch):
    """UCXX listens on every interface, so the real one runs only in a network namespace."""
    real_connect = internals.connect

    def connect(comm, options):
        if comm.size == 1:
            return real_connect(comm, options)
        progress = ProgressThread(Statistics.from_options(options))
        return MagicMock(rank=comm.rank, nranks=comm.size, progress_thread=progress)

    monkeypatch.setattr(internals, "connect", connect)
