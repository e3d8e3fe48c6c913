"""A bad argument on one rank fails that call on all ranks, and shifts no ID."""

import inspect
import threading

import numpy as np
import polars as pl
import pytest

import polars_spmd as spmd

ROWS = pl.DataFrame({"key": [1, 2]})
ROOT = {"root": [3, -1, "0", None, 0.0]}
ALGORITHM = {"algorithm": ["fast", 1]}
REDUCTION = {"a": [None, "1", [1], ROWS], "op": ["mean", None, sum], **ALGORITHM}
OBJECTS = pl.DataFrame({"key": [object()]})
ITEMS = {
    "items": [
        *(None, 3, "abc", b"abc", dict.fromkeys(range(3)), {0, 1, 2}, iter(range(3))),
        *(pl.DataFrame(np.eye(3)), pl.Series([1, 2, 3]), np.array(3)),
        *([], [1, 2], [1, 2, 3, 4], np.ones((2, 3))),
        *([threading.Lock(), 1, 2], [0, 1, OBJECTS], [0, OBJECTS, 2]),
    ]
}
# For each collective: good arguments, of which the first is required, and bad values for each.
CALLS = {
    "barrier": ({}, {}),
    "allgather": ({"x": 1}, {"x": [threading.Lock(), OBJECTS], **ALGORITHM}),
    "gather": ({"x": 1}, {"x": [threading.Lock(), OBJECTS], **ROOT}),
    "broadcast": ({"x": 1, "root": 1}, {"x": [threading.Lock(), OBJECTS], **ROOT, **ALGORITHM}),
    "scatter": ({"items": [0, 1, 2], "root": 1}, ITEMS | ROOT),
    "alltoall": ({"items": [0, 1, 2]}, ITEMS),
    "allreduce": ({"a": 1}, REDUCTION),
    "reduce": ({"a": np.ones(3)}, REDUCTION | ROOT),
    "reducescatter": ({"a": np.ones(3)}, REDUCTION | {"a": [None, 1, 2**70]}),
    "shuffle": ({"df": ROWS, "by": "key"}, {"df": [None, ROWS.lazy(), OBJECTS], "by": [[], "no"]}),
    "split": ({"color": 0}, {"color": ["red", 0.5], "key": [None]}),
}


def test_the_table_has_every_argument_of_every_call_that_takes_an_id():
    methods = inspect.getmembers(spmd.Communicator, inspect.isfunction)
    arguments = {name: {*inspect.signature(each).parameters} - {"self"} for name, each in methods}
    taking = {name: each for name, each in arguments.items() if "op_id" in each and name[0] != "_"}
    assert taking == {name: {*bad, "op_id"} for name, (_, bad) in CALLS.items()}


def test_a_bad_argument_on_one_rank_fails_the_call_on_all_and_shifts_no_id():
    def job(comm):
        with spmd.reserve_op_id(comm) as used:
            comm.barrier(op_id=used)
        errors = []
        for name, (good, bad) in CALLS.items():
            bad = bad | {"op_id": [0, used], "misspelt": [1]}
            attempts = [good | {key: value} for key, values in bad.items() for value in values]
            without_the_first = dict(list(good.items())[1:])
            for arguments in attempts + [without_the_first] * bool(good):
                with pytest.raises(Exception, match="Raised on rank 1") as caught:
                    getattr(comm, name)(**(arguments if comm.rank == 1 else good))
                errors.append(caught.type)
                assert comm.allgather(len(errors)) == [len(errors)] * 3
        for count in (None, 0, 1.5):
            with (
                pytest.raises((TypeError, ValueError), match="count must be"),
                spmd.lease_op_ids(comm, count if comm.rank == 1 else 1),
            ):
                pass
        return errors, comm.allgather(comm.rank)

    first, *others = spmd.run_threads(job, 3)
    assert others == [first, first]


def test_a_bad_id_in_place_of_a_reserved_one_fails_the_others_when_it_leaves_the_block():
    def job(comm):
        with pytest.raises(TypeError, match="op_id must come"), spmd.reserve_op_id(comm) as op_id:
            comm.barrier(op_id=str(op_id) if comm.rank == 1 else op_id)
        return comm.allgather(comm.rank)

    assert spmd.run_threads(job, 3) == [[0, 1, 2]] * 3
