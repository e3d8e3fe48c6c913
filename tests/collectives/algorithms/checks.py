"""What array collectives must do on every transport. Each check runs on every rank."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import polars_spmd as spmd

OPS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
ALGORITHMS = [None, "ring", "tree"]
# Eight-byte elements: several segments for each of three ranks, and a prime.
LARGE = 900_001


def operand_of(rank, shape, dtype="float64"):
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng(rank).choice([-2, -1, 1, 2, 3], shape).astype(dtype)


def reduced(op, operands):
    return (
        OPS[op].reduce(np.stack(operands), dtype=type(operands[0].dtype)).astype(operands[0].dtype)
    )


def assert_new_and_equal(got, expected, source):
    assert type(got) is np.ndarray
    np.testing.assert_array_equal(got, expected, strict=True)
    assert got.flags.writeable
    assert not np.shares_memory(got, source)


def assert_reductions(comm, operands, op="sum", algorithm=None):
    mine, whole, root = operands[comm.rank], np.asarray(reduced(op, operands)), comm.size // 2
    before = mine.copy()
    assert_new_and_equal(comm.allreduce(mine, op, algorithm=algorithm), whole, mine)
    got = comm.reduce(mine, op, root, algorithm=algorithm)
    if comm.rank == root:
        assert_new_and_equal(got, whole, mine)
    else:
        assert got is None
    if mine.ndim:
        part = np.array_split(whole, comm.size)[comm.rank]
        assert_new_and_equal(comm.reducescatter(mine, op, algorithm=algorithm), part, mine)
    np.testing.assert_array_equal(mine, before)


def assert_moves(comm, operands, algorithm=None):
    mine, last = operands[comm.rank], comm.size - 1
    for got, expected in zip(comm.allgather(mine, algorithm=algorithm), operands, strict=True):
        assert_new_and_equal(got, expected, mine)
    got = comm.broadcast(mine if comm.rank == last else None, last, algorithm=algorithm)
    assert_new_and_equal(got, operands[last], mine)
    if algorithm is not None:
        return
    gathered = comm.gather(mine, last)
    assert (gathered is None) == (comm.rank != last)
    for got, expected in zip(gathered or operands, operands, strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
    comm.send(mine, (comm.rank + 1) % comm.size)
    assert_new_and_equal(comm.recv((comm.rank - 1) % comm.size), operands[comm.rank - 1], mine)


def reductions_equal_numpy(comm):
    operands = [operand_of(rank, (13, 3)) for rank in range(comm.size)]
    for algorithm in ALGORITHMS:
        for op in OPS:
            assert_reductions(comm, operands, op, algorithm)


def large_arrays_arrive_whole(comm):
    operands = [np.arange(LARGE) * (rank + 1) for rank in range(comm.size)]
    ragged = [operand[: LARGE // 1000**rank] for rank, operand in enumerate(operands)]
    for algorithm in ALGORITHMS:
        assert_reductions(comm, operands, "sum", algorithm)
        assert_moves(comm, ragged[::-1], algorithm)


def rounding_is_the_same_on_every_rank_and_in_every_run(comm):
    for length in (100, 100_003):
        values = np.random.default_rng(comm.rank).lognormal(0, 10, length).astype("float32")
        for algorithm in ALGORITHMS:
            runs = [comm.allreduce(values, algorithm=algorithm).tobytes() for _ in range(2)]
            assert {bits for each in comm.allgather(runs) for bits in each} == {runs[0]}


def overlapping_views_travel_at_once_in_any_order(comm):
    buffer = np.arange(300_000) * (comm.rank + 1)
    spans = [slice(None), slice(None), slice(200_000), slice(100_000, None), slice(0, None, 2)]
    calls = []
    for span in spans:
        with spmd.reserve_op_id(comm) as op_id:
            calls.append((span, op_id))
    random.Random(comm.rank).shuffle(calls)

    def check(span, op_id):
        expected = np.arange(300_000)[span] * sum(range(comm.size + 1))
        assert_new_and_equal(comm.allreduce(buffer[span], op_id=op_id), expected, buffer)

    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(check, *zip(*calls, strict=True)))
    for span in spans:
        comm.send(buffer[span], 0)
    buffer[:] = 0
    for rank in range(comm.size) if comm.rank == 0 else ():
        for span in spans:
            np.testing.assert_array_equal(comm.recv(rank), np.arange(300_000)[span] * (rank + 1))


def any_difference_between_ranks_is_a_mismatch(comm):
    usual = {"a": np.ones((2, 3)), "op": "sum", "root": 0, "algorithm": None}
    for change, shown in [
        ({"a": np.ones((3, 2))}, r"shape \(3, 2\)"),
        ({"a": np.ones(LARGE)}, rf"shape \({LARGE},\)"),
        ({"a": np.ones((2, 3), "int64")}, "dtype int64"),
        ({"op": "max"}, "op 'max'"),
        ({"root": 1}, r"reduce\(root=1\)"),
        ({"algorithm": "ring"}, "algorithm 'ring'"),
    ]:
        with pytest.raises(spmd.CollectiveMismatchError, match=f"rank 1: {shown}"):
            comm.reduce(**(usual | change if comm.rank == 1 else usual))
    with pytest.raises(spmd.CollectiveMismatchError, match="rank 1: allgather by tree"):
        comm.allgather(np.ones(2), algorithm="tree" if comm.rank == 1 else None)
    assert comm.allreduce(1) == comm.size


ARRAY_CHECKS = [
    reductions_equal_numpy,
    large_arrays_arrive_whole,
    rounding_is_the_same_on_every_rank_and_in_every_run,
    overlapping_views_travel_at_once_in_any_order,
    any_difference_between_ranks_is_a_mismatch,
]
