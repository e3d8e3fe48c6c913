"""CuPy arrays come back as CuPy arrays on their own GPU."""

import numpy as np
import pytest

import polars_spmd as spmd
from tests.collectives.algorithms.checks import ALGORITHMS, LARGE, operand_of

cupy = pytest.importorskip("cupy", reason="needs CuPy and a GPU")
pytestmark = pytest.mark.skipif(not cupy.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("length", [0, 7, LARGE])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_collectives(algorithm, length):
    operands = [operand_of(rank, (2, length)).T for rank in range(2)]

    def run(comm):
        cupy.cuda.Device(comm.rank % cupy.cuda.runtime.getDeviceCount()).use()
        mine, other = cupy.asarray(operands[comm.rank]), 1 - comm.rank
        comm.send(mine, other)
        for got, expected in [
            (comm.allreduce(mine, algorithm=algorithm), sum(operands)),
            (comm.reducescatter(mine), np.array_split(sum(operands), 2)[comm.rank]),
            (comm.allgather(mine, algorithm=algorithm)[other], operands[other]),
            (comm.broadcast(mine, algorithm=algorithm), operands[0]),
            (comm.allgather([mine])[other][0], operands[other]),
            (comm.alltoall([mine, mine])[other], operands[other]),
            (comm.scatter(cupy.stack([mine, mine])), operands[0]),
            (comm.recv(other), operands[other]),
        ]:
            assert (type(got), got.device) == (cupy.ndarray, mine.device)
            np.testing.assert_array_equal(got.get(), expected, strict=True)

    spmd.run_threads(run, 2)
