import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

import polars_spmd as spmd


class Model:
    pass


def test_threads_that_call_at_once_share_one_value():
    built, calling = [], threading.Barrier(8)

    @spmd.once_per_rank
    def model():
        """Loads it."""
        built.append(Model())
        return built[-1]

    with ThreadPoolExecutor(8) as pool:
        values = list(pool.map(lambda _: (calling.wait(30), model())[1], range(8)))
    assert values == built * 8
    assert (model.__name__, model.__doc__) == ("model", "Loads it.")


def test_a_failure_is_not_kept_and_the_value_ends_with_its_function():
    outcomes = [Model(), None]
    model = spmd.once_per_rank(lambda: outcomes.pop() or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model()
    value = weakref.ref(model())
    assert value() is model()
    del model
    assert value() is None


@pytest.mark.parametrize("factory", [5, lambda name: name])
def test_it_takes_a_function_without_arguments(factory):
    with pytest.raises(TypeError, match="function without arguments"):
        spmd.once_per_rank(factory)


def test_a_udf_that_uses_it_is_distributed():
    cache = spmd.once_per_rank(dict)
    digits = pl.col("a").map_elements(lambda x: cache().setdefault(x, len(str(x))), pl.Int64)

    def work(comm):
        with spmd.SPMDEngine(comm, fallback="raise") as engine:
            return pl.LazyFrame({"a": [1, 10, 100]}).select(digits).collect(engine=engine)["a"]

    assert spmd.run_threads(work, 2)[0].to_list() == [1, 2, 3]
