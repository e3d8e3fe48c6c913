"""Array collectives give NumPy's answer, whatever the ranks, dtype and layout."""

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.collectives.algorithms import relay
from tests.collectives.algorithms.checks import (
    ALGORITHMS,
    OPS,
    assert_moves,
    assert_new_and_equal,
    assert_reductions,
    operand_of,
    reductions_equal_numpy,
)


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"x" + array.tobytes(), array.dtype, offset=1)


LAYOUTS = {
    "0-d": lambda rank: np.array(rank + 1.5),
    "empty": lambda rank: operand_of(rank, 0),
    "no columns": lambda rank: operand_of(rank, (4, 0)),
    "fewer rows than ranks": lambda rank: operand_of(rank, (2, 5)),
    "strided": lambda rank: operand_of(rank, (10, 6))[::-3, 1::2],
    "one element of many": lambda rank: operand_of(rank, 10)[::20],
    "Fortran on one rank": lambda rank: np.array(operand_of(rank, (5, 3)), order="CF"[rank == 1]),
    "repeated": lambda rank: np.broadcast_to(operand_of(rank, 3), (4, 3)),
    "read-only": lambda rank: read_only(operand_of(rank, 7)),
    "unaligned": lambda rank: unaligned(operand_of(rank, 7)),
    "big-endian": lambda rank: operand_of(rank, 7, ">i4"),
}


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr(relay, "SEGMENT_BYTES", 64)


@pytest.mark.parametrize("ranks", range(1, 10))
def test_each_op_and_algorithm_equals_numpy(ranks):
    def run(comm):
        reductions_equal_numpy(comm)
        for algorithm in ALGORITHMS:
            assert_moves(comm, [operand_of(rank, 5 * rank) for rank in range(ranks)], algorithm)

    spmd.run_threads(run, ranks)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    def run(comm):
        operands = [LAYOUTS[layout](rank) for rank in range(comm.size)]
        for algorithm in ALGORITHMS:
            assert_reductions(comm, operands, "sum", algorithm)
            assert_moves(comm, operands, algorithm)

    spmd.run_threads(run, 3)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint64", "float16", "longdouble", "complex64", "clongdouble"]
)
def test_results_keep_their_dtype(dtype):
    def run(comm):
        operands = [(operand_of(rank, 23, "int64") + 1).astype(dtype) for rank in range(comm.size)]
        if operands[0].dtype.kind == "c":
            operands = [operand + 1j * operand[::-1] for operand in operands]
        for op in OPS:
            for algorithm in (None, "ring"):
                assert_reductions(comm, operands, op, algorithm)

    spmd.run_threads(run, 3)


def test_times_have_a_min_and_a_max_and_durations_a_sum():
    def run(comm):
        durations = np.array([comm.rank + 1, "NaT"], "m8[ms]")
        times = np.datetime64("2020-01-01", "ms") + durations
        assert_new_and_equal(comm.allreduce(durations), np.array([3, "NaT"], "m8[ms]"), durations)
        assert comm.allreduce(times, "max")[0] == np.datetime64("2020-01-01T00:00:00.002")

    spmd.run_threads(run, 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_nan_spreads_and_overflow_is_silent(algorithm):
    def run(comm):
        values = np.where(np.arange(4) == comm.rank, np.nan, 1e308)
        for op, last in [("min", 1e308), ("max", 1e308), ("sum", np.inf)]:
            got = comm.allreduce(values, op, algorithm=algorithm)
            np.testing.assert_array_equal(got, [np.nan] * 3 + [last])
        assert comm.allreduce(np.uint8([100]), algorithm=algorithm).tolist() == [44]

    spmd.run_threads(run, 3)


def test_scalars_come_back_as_scalars():
    def run(comm):
        got = [comm.allreduce(each) for each in (2, 0.25, True, np.float32(1))]
        assert [(type(each), each) for each in got] == [
            (int, 4),
            (float, 0.5),
            (int, 2),
            (np.float32, 2),
        ]

    spmd.run_threads(run, 2)


def test_python_numbers_are_reduced_exactly():
    long = Decimal("0." + "3" * 38)
    cases = [
        ([2**62] * 3, "sum", 3 * 2**62),
        ([2**62] * 3, "prod", 2**186),
        ([1 << 10**6, 1, -1], "sum", 1 << 10**6),
        ([2**63, -1, 2**64 + 1], "max", 2**64 + 1),
        ([2**53 + 1, float(2**53), 2**70], "min", float(2**53)),
        ([True] * 3, "sum", 3),
        ([True] * 3, "prod", 1),
        ([True, False, True], "min", False),
        ([0, 0.5, 0.25], "sum", 0.75),
        ([0, np.int64(2**62), np.int64(2**62)], "sum", 2**63),
        ([1.0, math.nan, 0.0], "min", math.nan),
        ([1j, 1, 2 - 1j], "max", 2 - 1j),
        ([Fraction(1, 3)] * 3, "sum", Fraction(1)),
        ([long] * 3, "sum", Decimal("0." + "9" * 38)),
    ]

    def run(comm):
        for values, op, expected in cases:
            for algorithm in (None, "ring"):
                got = comm.allreduce(values[comm.rank], op, algorithm=algorithm)
                assert type(got) is type(expected)
                assert got == expected or (math.isnan(got) and math.isnan(expected))
        assert comm.reduce(2**62, root=1) == [None, 3 * 2**62, None][comm.rank]
        with pytest.raises(TypeError, match="unsupported operand"):
            comm.reduce([Decimal(1), 0.5, 1][comm.rank])
        with pytest.raises(spmd.CollectiveMismatchError, match="int8 on rank 0 and int16"):
            comm.allreduce(np.int16(1) if comm.rank else np.int8(1))
        with pytest.raises(spmd.CollectiveMismatchError, match="'min'"):
            comm.allreduce(1, "max" if comm.rank else "min")

    spmd.run_threads(run, 3)


@pytest.mark.parametrize("algorithm", [None, "tree"])
def test_arrays_that_cannot_be_reduced_still_travel(algorithm):
    def run(comm):
        for array in [
            np.array(["a", "bcd"]),
            np.array([(1, 2.5)], [("a", "i1"), ("b", ">f8")]),
            np.array(["2020-01-01"], "M8[D]"),
            np.array([{"a": 1}, None]),
            np.ma.masked_array([1, 2], [True, False]),
            np.asfortranarray(operand_of(0, (3, 4))),
        ]:
            got = comm.allgather(array, algorithm=algorithm)[1 - comm.rank]
            assert (type(got), got.dtype, got.strides) == (type(array), array.dtype, array.strides)
            assert got.tolist() == array.tolist()

    spmd.run_threads(run, 2)


def test_ranks_may_gather_arrays_frames_and_other_values_at_once():
    values = [np.arange(50_000), pl.DataFrame({"a": range(50_000)}), np.arange(2), "text"]

    def run(comm):
        for got in (comm.allgather(values[comm.rank]), comm.gather(values[comm.rank], 1) or values):
            assert [type(each) for each in got] == [type(each) for each in values]
            assert all(map(np.array_equal, got, values))

    spmd.run_threads(run, len(values))
