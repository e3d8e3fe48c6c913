"""What goes wrong in an array collective on one rank raises on all, and leaves nothing behind."""

import threading

import numpy as np
import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.collectives.algorithms import folds, reductions
from polars_spmd.collectives.bootstrap.tcp_job import disconnect
from tests.collectives.algorithms.checks import LARGE
from tests.collectives.support import eventually, records_held
from tests.collectives.tcp_ranks import run_on_tcp


def assert_still_usable(comm):
    assert comm.allreduce(np.ones(LARGE // 100)).max() == comm.size
    comm.barrier()
    eventually(lambda: records_held(comm) == 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": np.array(["text"])}, TypeError, "sum of arrays of dtype <U4; cast"),
        ({"a": np.array([1], object)}, TypeError, "not dtype object; cast"),
        ({"a": np.array([1], "M8[s]")}, TypeError, "sum of arrays of dtype datetime64"),
        ({"a": np.ma.masked_array([1.0])}, TypeError, "not MaskedArray; convert"),
        ({"a": pl.Series([1.0])}, TypeError, "not Series; convert"),
        ({"a": None}, TypeError, "not NoneType"),
        ({"a": np.array(1.0)}, ValueError, "splits the first axis"),
        ({"op": "mean"}, ValueError, "op must be 'sum', 'prod', 'min' or 'max', not 'mean'"),
        ({"algorithm": "fast"}, ValueError, "algorithm must be 'ring', 'tree' or None"),
    ],
)
def test_a_bad_argument_on_one_rank_raises_on_all(arguments, error, message):
    def run(comm):
        with pytest.raises(error, match=message):
            comm.reducescatter(**{"a": np.ones(1)} | (arguments if comm.rank == 1 else {}))
        assert_still_usable(comm)

    spmd.run_threads(run, 3)


def test_a_root_must_be_a_rank():
    with pytest.raises(ValueError, match="root must be a rank from 0 to 1, not 2"):
        spmd.run_threads(lambda comm: comm.reduce(np.ones(1), root=2), 2)


@pytest.mark.parametrize("algorithm", ["ring", "tree"])
def test_a_failure_half_way_raises_on_all(monkeypatch, algorithm):
    fold, calls = folds._fold, []

    def fail_the_second_on_rank_2(*arguments):
        if threading.current_thread().name == "spmd-progress-2":
            calls.append(None)
            if len(calls) == 2:
                raise MemoryError("no room")
        fold(*arguments)

    def run(comm):
        with pytest.raises(MemoryError, match="rank 2"):
            comm.allreduce(np.ones(LARGE), algorithm=algorithm)
        assert_still_usable(comm)

    monkeypatch.setattr(folds, "_fold", fail_the_second_on_rank_2)
    spmd.run_threads(run, 3)


def test_a_rank_that_has_left_is_an_error():
    def run(comm):
        if comm.rank != 2:
            with pytest.raises(spmd.RankLostError, match="rank 2"):
                comm.allreduce(np.ones(LARGE))

    spmd.run_threads(run, 3)


def test_a_rank_that_dies_while_others_send_to_it_is_an_error(monkeypatch):
    relay, comms = reductions.relay, {}

    def die_on_rank_2(operation, *arguments):
        if operation.rank == 2:
            disconnect(comms[2])
        relay(operation, *arguments)

    def run(comm):
        comms[comm.rank] = comm
        with pytest.raises(spmd.SPMDError if comm.rank == 2 else spmd.RankLostError):
            comm.allreduce(np.ones(LARGE))

    monkeypatch.setattr(reductions, "relay", die_on_rank_2)
    run_on_tcp(run, 3)
