"""Run an unchanged Polars query across processes, MPI ranks, Ray actors or threads."""

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.api.fault_tolerance import PeerHealth
from polars_spmd.collectives.api.leases import lease_op_ids
from polars_spmd.collectives.api.scopes import collective_id_scope, reserve_op_id
from polars_spmd.collectives.bootstrap.launch import world
from polars_spmd.collectives.bootstrap.thread_ranks import run_threads
from polars_spmd.collectives.protocol.ids import OpID
from polars_spmd.common.errors import (
    CollectiveMismatchError,
    CollectiveTimeoutError,
    CommitConflictError,
    FallbackError,
    FallbackWarning,
    QueryCancelledError,
    RankLostError,
    RemoteError,
    ScopeError,
    SPMDError,
)
from polars_spmd.engine.cudf.launch import cudf_engine
from polars_spmd.engine.process.engine import ProcessEngine
from polars_spmd.engine.ray.engine import RayEngine
from polars_spmd.engine.ray.group_member import group_communicator
from polars_spmd.engine.ray.groups import (
    create_collective_group,
    destroy_all_collective_groups,
    destroy_collective_group,
    get_collective_group,
    get_collective_groups,
)
from polars_spmd.engine.spmd.engine import SPMDEngine
from polars_spmd.streaming.dsl.repartition import repartition
from polars_spmd.streaming.udfs.item_loader import from_map
from polars_spmd.streaming.udfs.once_per_rank import once_per_rank
from polars_spmd.streaming.udfs.partition_function import map_partitions
from polars_spmd.streaming.udfs.rank_local import rank_local

__all__ = [
    "CollectiveMismatchError",
    "CollectiveTimeoutError",
    "CommitConflictError",
    "Communicator",
    "FallbackError",
    "FallbackWarning",
    "OpID",
    "PeerHealth",
    "ProcessEngine",
    "QueryCancelledError",
    "RankLostError",
    "RayEngine",
    "RemoteError",
    "SPMDEngine",
    "SPMDError",
    "ScopeError",
    "collective_id_scope",
    "create_collective_group",
    "cudf_engine",
    "destroy_all_collective_groups",
    "destroy_collective_group",
    "from_map",
    "get_collective_group",
    "get_collective_groups",
    "group_communicator",
    "lease_op_ids",
    "map_partitions",
    "once_per_rank",
    "rank_local",
    "repartition",
    "reserve_op_id",
    "run_threads",
    "world",
]
