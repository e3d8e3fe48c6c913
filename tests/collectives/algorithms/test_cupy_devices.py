"""A CuPy array stays on its device. A stand-in for CuPy, whose copies go to the current one."""

import sys
import threading
from types import SimpleNamespace

import numpy as np

import polars_spmd as spmd

current = threading.local()


class Device(int):
    def __enter__(self):
        current.before, current.number = getattr(current, "number", 0), self

    def __exit__(self, *_):
        current.number = current.before


class Array:
    def __init__(self, values):
        self.values, self.device = np.array(values), Device(getattr(current, "number", 0))
        self.dtype, self.itemsize, self.shape = values.dtype, values.itemsize, values.shape
        self.ndim = values.ndim

    def get(self, order):
        return self.values

    def copy(self, order):
        return Array(self.values)


def test_results_are_on_the_device_of_the_input(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Array, asarray=Array))

    def run(comm):
        with Device(comm.rank + 1):
            mine = Array(np.full(4, comm.rank))
        results = [*comm.allgather(mine), comm.broadcast(mine), comm.allreduce(mine)]
        return [(each.device, each.values[0]) for each in results]

    for rank, results in enumerate(spmd.run_threads(run, 3)):
        assert results == [(rank + 1, value) for value in (0, 1, 2, 0, 3)]
