"""Builds the summary of a UDF, and what several files of tests capture in one."""

import collections
import dataclasses
import queue
import threading
import types

import polars as pl

from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.udfs.summary import udfs_of

TABLE = pl.LazyFrame({"a": [1]})


def summary(function):
    reader = StepReader()
    (udf,) = udfs_of(reader.read(TABLE.select(pl.col("a").map_elements(function, pl.Int64))))
    return udf


def differences(make, values=(0, 1)):
    first, second = (summary(make(value)).hashes([]) for value in values)
    return sorted(name for name in first | second if first.get(name) != second.get(name))


def in_module(source, **variables):
    """The function `f` of a script that has these global variables."""
    module = types.ModuleType("script")
    vars(module).update(variables, __file__=__file__)
    exec(source, vars(module))
    return module.f


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    factor: int

    def __call__(self, x):
        return x * self.factor


class Model:
    def __init__(self, device):
        self.device, self.calls, self.codes = device, 0, {}

    def __call__(self, x):
        self.calls += 1
        if self.device:
            print(x)
        return x

    def encode(self, x):
        return self.codes.setdefault(x, len(self.codes))


def logging_udf(n):
    log, seen, counts, total, by_key = [n], {n}, collections.Counter([n]), n, {"a": [n]}
    lock, outbox, cell = threading.Lock(), queue.Queue(), [n]

    def note(target, x):
        target.append(x)

    def udf(x):
        nonlocal total
        log.append(x)
        note(log, x)
        log.extend(each for each in [x])
        seen.add(x)
        counts[x] += 1
        counts[0] = counts.get(0, 0) + 1
        by_key["a"].append(x)
        by_key.setdefault(x, []).append(x)
        outbox.put(x)
        with lock:
            total += 1
            cell[0] += x
        try:
            return log.append(x) or x
        except ValueError:
            log.append(None)

    return udf
