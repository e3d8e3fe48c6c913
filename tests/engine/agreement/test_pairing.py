"""Off the owner, no query is ever paired with another."""

import threading
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.common.secrets import identity_of
from polars_spmd.engine.agreement import row_orders
from tests.collectives.support import on_another_thread
from tests.engine.agreement import pairs
from tests.engine.agreement.pairs import FRAME, PAIRS, A
from tests.engine.support import assert_usable, rotated, until_id_is_taken
from tests.support.ranks import on_ranks


@pytest.fixture
def inputs(tmp_path):
    with pairs.serving(tmp_path) as served:
        yield served


def in_opposite_orders(engine, work):
    """`work(0)` and `work(1)`, each on a thread of its own."""
    started = {}
    with ThreadPoolExecutor(2) as pool:
        for which in rotated((0, 1), engine.rank):
            with until_id_is_taken(engine):
                started[which] = pool.submit(work, which)
    return [started[which].result() for which in (0, 1)]


@pytest.mark.parametrize("name", PAIRS)
def test_each_of_two_queries_gets_its_own_answer(inputs, name):
    first, second = (PAIRS[name].query(inputs, which).collect() for which in (0, 1))
    assert not first.equals(second)

    def work(engine):
        in_opposite_orders(engine, lambda which: pairs.run(engine, inputs, name, which))

    on_ranks(work, fallback="silent")


@pytest.mark.parametrize("name", ["captured value", "Python source", "open file"])
def test_what_no_plan_shows_needs_a_name(inputs, name):
    def work(engine):
        on_another_thread(lambda: pairs.run_without_a_name(engine, PAIRS[name].query(inputs, 0)))

    on_ranks(work)


@pytest.mark.parametrize(
    "random",
    [
        A.shuffle().head(3),
        A.sample(3),
        A.rank("random"),
        pl.concat_list(A, A).list.sample(1),
        pl.concat_list(A, A).list.eval(pl.element().shuffle()),
    ],
    ids=str,
)
def test_an_unseeded_random_query_needs_a_name(random):
    query = FRAME.lazy().select(random)

    def work(engine):
        for each in (query, query.cache().head()):
            on_another_thread(lambda each=each: pairs.run_without_a_name(engine, each))

    on_ranks(work)


def test_a_seeded_one_does_not():
    query = FRAME.lazy().select(A.shuffle(1).head(3))
    results = on_ranks(
        lambda engine: on_another_thread(lambda: query.collect(engine=engine)), fallback="silent"
    )
    assert all(each.equals(query.collect()) for each in results)


def test_two_queries_that_differ_only_in_their_signatures_both_fail(inputs):
    """Rank 2 holds the first back until the others have started both."""
    others_started = threading.Barrier(3)

    def work(engine):
        def start(which):
            return PAIRS["signature"].query(inputs, which).collect(engine=engine, background=True)

        if engine.rank == 2:
            others_started.wait()
        running = [on_another_thread(lambda n=n: start(n)) for n in rotated((0, 1), engine.rank)]
        if engine.rank != 2:
            others_started.wait()
        for each in running:
            with pytest.raises(spmd.ScopeError, match="differ only in their credentials"):
                each.fetch_blocking()
        assert_usable(engine)

    on_ranks(work)


def test_each_rank_may_have_a_signature_of_its_own(inputs):
    def work(engine):
        query = pl.scan_csv(f"{inputs.url}?id=7&sig={engine.rank}&sv=1")
        return [on_another_thread(lambda: query.collect(engine=engine)).item() for _ in range(2)]

    assert on_ranks(work) == [[7, 7]] * 3


@pytest.mark.parametrize("is_provided", [False, True])
def test_other_credentials_on_one_rank_are_refused_and_equal_ones_are_not(bucket, is_provided):
    FRAME.write_parquet(url := f"{bucket.url}/rows.parquet", **bucket.access)

    def access(user):
        keys = {"aws_access_key_id": f"key{user}", "aws_secret_access_key": "secret"}
        options = {**bucket.access["storage_options"], **keys}
        if not is_provided:
            return {"storage_options": options, "credential_provider": None}
        others = {name: value for name, value in options.items() if name not in keys}
        return {"storage_options": others, "credential_provider": lambda: (keys, None)}

    def work(engine):
        def height(n):
            scan = pl.scan_parquet(url, **access(10 * engine.rank + n))
            return on_another_thread(lambda: scan.collect(engine=engine)).height

        assert [height(0), height(0)] == [100, 100]
        with pytest.raises(spmd.ScopeError, match="credentials"):
            height(1)

    on_ranks(work)


@pytest.mark.parametrize(
    ("query", "is_signing"),
    [
        *((f"{name}={{}}", False) for name in ("st", "se", "sig", "expires", "signature")),
        ("x-amz-date={}", False),
        ("name=it's ({})", False),
        ("X-Amz-Signature=0&x-amz-meta-day={}", False),
        ("X-Amz-Signature=0&st={}", False),
        ("X-Amz-Signature={0}&X-Amz-Date={0}&X-Amz-Credential={0}&id=1", True),
        ("X-Goog-Signature={0}&X-Goog-Expires={0}", True),
        ("AWSAccessKeyId={0}&Signature={0}&Expires={0}", True),
        ("sv=1&sig={0}&se={0}&st={0}", True),
    ],
)
def test_only_the_parameters_of_a_signature_are_left_out(query, is_signing):
    first, second = (identity_of(f"https://host/file?{query.format(n)}") for n in "12")
    assert (first == second) == is_signing


def test_row_order_that_cannot_show_may_differ_between_ranks():
    def work(engine):
        rows = (FRAME.reverse() if engine.rank else FRAME).lazy()
        query = rows.join(rows.select(A + 1), on="a").select(A.sum())
        return on_another_thread(lambda: query.collect(engine=engine)).item()

    assert on_ranks(work) == [4950] * 3


def test_row_order_that_can_show_and_differs_is_an_error_long_before_the_timeout(monkeypatch):
    monkeypatch.setattr(row_orders, "PATIENCE", 0.2)

    def work(engine):
        query = FRAME.select(A.shuffle(engine.rank)).lazy().head(1)
        with pytest.raises(spmd.ScopeError, match=r"row order.*Sort the frame"):
            on_another_thread(lambda: query.collect(engine=engine))
        assert_usable(engine)

    on_ranks(work)
