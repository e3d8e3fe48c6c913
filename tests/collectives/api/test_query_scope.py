import contextlib
import gc
import os
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.collectives.api.query_scope import open_query_scope
from polars_spmd.collectives.transports.threads import ThreadTransport
from polars_spmd.common.errors import QueryAborted
from tests.collectives.support import (
    PATIENCE,
    QUERY,
    eventually,
    numbers,
    on_another_thread,
    records_held,
    run_query,
    wait_for,
)
from tests.support.mpi_launch import run_script


def open_query(comm):
    return open_query_scope(comm, lambda: pytest.fail("the owner needs no fingerprint"))


@pytest.mark.parametrize("ranks", [1, 3])
def test_observations_and_allgathers_in_any_order(ranks):
    def program(comm):
        scope = open_query(comm)
        payloads = scope.enter(QUERY, {"rank": comm.rank})
        with ThreadPoolExecutor(3) as pool:
            indexes = random.Random(comm.rank).sample([0, 5, 9], 3)
            results = {index: pool.submit(scope.allgather, index, index) for index in indexes}
        with pytest.raises(RuntimeError, match="already used index 5"):
            scope.allgather(5, None)
        scope.finish(None)
        return scope.id, payloads, {index: each.result() for index, each in results.items()}

    payloads = [{"rank": rank} for rank in range(ranks)]
    expected = "threads/0", payloads, {index: [index] * ranks for index in (0, 5, 9)}
    assert spmd.run_threads(program, ranks) == [expected] * ranks


def test_equal_queries_off_the_owner_are_told_apart_by_their_count():
    def program(comm):
        def ids():
            return [run_query(comm, lambda scope: scope.id, fingerprint="abc") for _ in range(2)]

        return on_another_thread(ids)

    assert spmd.run_threads(program, 2) == [["threads/query:abc#0", "threads/query:abc#1"]] * 2


def test_a_query_outlives_the_scope_that_it_was_opened_in():
    def program(comm):
        with spmd.collective_id_scope(comm):
            scope = open_query(comm)
        if comm.rank == 0:
            entered = scope.enter_async(QUERY, 0)
        # Rank 0 has probed rank 1 about the query by the time it learns that this is skipped.
        with spmd.collective_id_scope(comm):
            if comm.rank == 0:
                with pytest.raises(spmd.CollectiveMismatchError):
                    comm.barrier()
        comm.barrier()
        payloads = entered.result(PATIENCE) if comm.rank == 0 else scope.enter(QUERY, 1)
        scope.finish(None)
        return payloads

    assert spmd.run_threads(program, 2) == [[0, 1]] * 2


def test_thousands_of_queries_wait_without_threads_and_run_a_few_at_a_time(tune):
    tune(max_running_queries=4)

    def program(comm):
        scopes = [open_query(comm) for _ in range(2000)]
        random.Random(comm.rank).shuffle(scopes)
        admitted = SimpleQueue()
        for scope in scopes:
            entered = scope.enter_async(QUERY, scope.id)
            entered.add_done_callback(lambda done, scope=scope: admitted.put((scope, done)))
        comm.barrier()
        assert admitted.qsize() == 4
        comm.barrier()
        for _ in scopes:
            scope, entered = admitted.get(timeout=PATIENCE)
            assert entered.result() == [scope.id] * 2
            assert admitted.qsize() < 4
            scope.finish(None)

    spmd.run_threads(program, 2)


def test_the_timeout_of_an_asynchronous_entry_fires_without_a_waiting_thread():
    has_fired = threading.Event()

    def program(comm):
        scope = open_query(comm)
        if comm.rank == 0:
            wait_for(has_fired)
        entered = scope.enter_async(QUERY, None)
        entered.add_done_callback(lambda _: has_fired.set())
        wait_for(has_fired)
        with pytest.raises(spmd.CollectiveTimeoutError, match="waiting for rank 0 in query"):
            scope.finish(entered.exception(PATIENCE))

    spmd.run_threads(program, 2, timeout=0.1)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_failure_before_entering_does_not_wait_for_the_others(ranks):
    has_raised = threading.Event()

    def program(comm):
        if comm.rank == ranks - 1:
            with pytest.raises(ValueError, match="cannot plan"):
                open_query(comm).finish(ValueError("cannot plan"))
            has_raised.set()
        else:
            wait_for(has_raised)
            with pytest.raises(ValueError, match="cannot plan"):
                run_query(comm)

    spmd.run_threads(program, ranks)


def test_a_failure_is_agreed_while_another_rank_still_computes():
    has_raised = threading.Event()

    def program(comm):
        calls = []

        def body(scope):
            scope.on_failure(lambda: calls.append("early"))
            if comm.rank == 1:
                on_another_thread(lambda: scope.fail(spmd.QueryCancelledError("stop")))
                scope.fail(ValueError("too late to count"))
            else:
                wait_for(has_raised)
                eventually(lambda: calls)
            scope.on_failure(lambda: calls.append("late"))
            with pytest.raises(QueryAborted):
                scope.allgather(0, None)

        with pytest.raises(spmd.QueryCancelledError, match="rank 1"):
            run_query(comm, body)
        has_raised.set()
        return calls

    assert spmd.run_threads(program, 2) == [["early", "late"]] * 2


def test_an_exchange_delivers_whole_frames_in_each_sources_order(tune):
    tune(max_frame_bytes=100_000, window_bytes=1, min_window_bytes=50_000)
    sizes = [3, 700_000, 0, 20_000, 1]

    def body(scope):
        sent = [numbers(rows, scope.rank) for rows in sizes]
        received = [[] for _ in range(scope.size)]
        exchange = scope.exchange(0, lambda source, frame: received[source].append(frame))
        for frame in sent:
            exchange.send(frame, range(scope.size))
        exchange.finish()
        assert all(a is b for a, b in zip(received[scope.rank], sent, strict=True))
        for source, frames in enumerate(received):
            for frame, rows in zip(frames, sizes, strict=True):
                assert_frame_equal(frame, numbers(rows, source))

    spmd.run_threads(lambda comm: run_query(comm, body), 3)


def test_a_value_that_cannot_be_sliced_is_cut_into_frames(tune):
    tune(max_frame_bytes=1000, eager_bytes=100)
    values = [bytes(range(256)) * 1000, b"x" * 1000, None]
    assert spmd.run_threads(lambda comm: comm.allgather(values[comm.rank]), 3) == [values] * 3


def test_an_exchange_that_only_one_rank_opens_is_a_mismatch():
    def program(comm):
        with pytest.raises(spmd.CollectiveMismatchError, match="without exchange 7"):
            run_query(comm, lambda scope: scope.rank and scope.allgather(7, None))

    spmd.run_threads(program, 2)


def test_an_error_in_deliver_fails_the_query():
    def body(scope):
        exchange = scope.exchange(0, lambda source, frame: 1 / source)
        exchange.send(numbers(1), [1 - scope.rank])
        exchange.finish()

    def program(comm):
        with pytest.raises(ZeroDivisionError, match="rank 1"):
            run_query(comm, body)

    spmd.run_threads(program, 2)


def test_a_sender_without_credit_blocks_and_holds_up_nothing_else(tune, monkeypatch):
    tune(max_frame_bytes=100_000, eager_bytes=8 << 10)
    on_the_wire = []
    send = ThreadTransport.send

    def record(transport, rank, header, parts):
        on_the_wire.append(sum(map(len, parts)))
        send(transport, rank, header, parts)

    monkeypatch.setattr(ThreadTransport, "send", record)

    def body(scope):
        if scope.rank == 1:
            scope.allgather(1, "the sender is blocked")
            raise ValueError("never opened the exchange")
        exchange = scope.exchange(0, print)
        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(exchange.send, numbers(2_000_000), [1])
            eventually(lambda: exchange._backlog)
            assert not sending.done()
            scope.allgather(1, None)
            sending.result(PATIENCE)

    with pytest.raises(ValueError, match="never opened the exchange"):
        spmd.run_threads(lambda comm: run_query(comm, body), 2)
    assert sum(on_the_wire) < 1000


class CheckedExchange:
    """Sends each rank frames that name their exchange, source and destination, and checks them."""

    def __init__(self, scope, index, rows, room=None):
        self.scope, self.index, self.rows = scope, index, rows
        self.received = [[] for _ in range(scope.size)]
        self.stream = scope.exchange(index, lambda r, frame: self.received[r].append(frame), room)

    def frames(self, source, target):
        start = ((self.index * 10 + source) * 10 + target) * 10**7
        return [numbers(self.rows, start + part * self.rows) for part in range(8)]

    def run(self):
        rank = self.scope.rank
        for target in range(self.scope.size):
            for frame in self.frames(rank, target):
                self.stream.send(frame, [target])
        self.stream.finish()
        for source, frames in enumerate(self.received):
            assert pl.concat(frames).equals(pl.concat(self.frames(source, rank)))


# Frames of so many rows use up the credit that `small_windows` leaves a stream.
LARGE = 2000


@pytest.fixture(params=[(3, 16), (7, 2)], ids=["flat", "deep"])
def small_windows(request, tune):
    """Runs a query's body on thread ranks whose senders soon have to wait for credit."""
    ranks, fan_out = request.param
    limits = {"eager_bytes": 2000, "max_frame_bytes": 10_000, "min_window_bytes": 20_000}
    tune(fan_out=fan_out, window_bytes=1, **limits)
    return lambda body: spmd.run_threads(lambda comm: run_query(comm, body), ranks)


@pytest.mark.parametrize("slow_rank", [0, 1, 2], ids=["top", "inner", "leaf"])
@pytest.mark.parametrize("hindrance", ["unopened", "paused"])
def test_an_exchange_that_a_receiver_holds_up_delays_no_other(small_windows, hindrance, slow_rank):
    def body(scope):
        is_slow = scope.rank == slow_rank
        held = None if is_slow and hindrance == "unopened" else CheckedExchange(scope, 0, LARGE)
        if is_slow and held:
            held.stream.pause_senders(True)
        scope.allgather(1, None)
        with ThreadPoolExecutor(1) as pool:
            running = held and pool.submit(held.run)
            try:
                if not is_slow:
                    eventually(lambda: is_out_of_credit(scope, 0, slow_rank))
                scope.allgather(2, None)
                CheckedExchange(scope, 3, LARGE).run()
                CheckedExchange(scope, 4, 1, room=1 << 20).run()
                assert not (running and running.done())
                scope.allgather(5, None)
                if held is None:
                    running = pool.submit(CheckedExchange(scope, 0, LARGE).run)
                elif is_slow:
                    held.stream.pause_senders(False)
                running.result(PATIENCE)
            except BaseException as error:
                scope.fail(error)
                raise

    small_windows(body)


def test_the_frame_at_which_a_receiver_pauses_renews_no_credit(tune):
    tune(window_bytes=1, min_window_bytes=20_000)

    def body(scope):
        owed = []

        def deliver(source, _frame):
            stream.pause_senders(True)
            operation = scope._operation
            inflow = operation.channel.streams._flows[operation.key].incoming[0, source]
            operation.progress.queue(lambda: owed.append(inflow.owed))

        stream = scope.exchange(0, deliver)
        scope.allgather(1, None)
        if scope.rank == 0:
            stream.send(numbers(1000), [1])
        else:
            eventually(lambda: owed)
            assert owed[0] >= 8000
        scope.allgather(2, None)
        stream.finish()

    spmd.run_threads(lambda comm: run_query(comm, body), 2)


def is_out_of_credit(scope, index, peer):
    operation = scope._operation
    outflow = operation.channel.streams._flows[operation.key].outgoing.get((index, peer))
    return outflow is not None and outflow.has_asked and len(outflow.frames) > 0


def test_exchanges_that_ranks_open_in_different_orders_stay_apart(small_windows):
    kinds = [(LARGE, None), (1, None), (LARGE, 1 << 20), (1, 1 << 20)]

    def body(scope):
        indexes = random.Random(scope.rank).sample(range(len(kinds)), len(kinds))
        with ThreadPoolExecutor(2 * len(kinds)) as pool:
            running, gathers = [], {}
            for index in indexes:
                running.append(pool.submit(CheckedExchange(scope, index, *kinds[index]).run))
                gathers[index] = pool.submit(scope.allgather, 10 + index, (index, scope.rank))
            for index, gather in gathers.items():
                assert gather.result(PATIENCE) == [(index, rank) for rank in range(scope.size)]
            for each in running:
                each.result(PATIENCE)

    small_windows(body)


def test_a_failure_ends_the_waits_in_all_exchanges(small_windows):
    def body(scope):
        if scope.rank == 1:
            scope.allgather(2, None)
            raise ValueError("opened neither")
        with ThreadPoolExecutor(2) as pool:
            sending = pool.submit(CheckedExchange(scope, 0, LARGE).run)
            finishing = pool.submit(scope.exchange(1, print).finish)
            eventually(lambda: is_out_of_credit(scope, 0, 1))
            with contextlib.suppress(QueryAborted):
                scope.allgather(2, None)
            aborted.extend(each.exception(PATIENCE) for each in (sending, finishing))

    aborted = []
    with pytest.raises(ValueError, match="opened neither"):
        small_windows(body)
    assert {type(each) for each in aborted} == {QueryAborted}


def test_a_thread_that_is_left_in_an_exchange_ends_with_the_query():
    def program(comm):
        scope = open_query(comm)
        scope.enter(QUERY, None)
        exchange = scope.exchange(0, print)
        left = SimpleQueue()

        def finish():
            with pytest.raises(RuntimeError, match="has ended") as caught:
                exchange.finish()
            left.put(caught)

        if comm.rank == 0:
            threading.Thread(target=finish, daemon=True).start()
        scope.finish(None)
        return comm.rank or left.get(timeout=PATIENCE)

    spmd.run_threads(program, 2)


def test_a_thread_is_not_charged_for_the_waits_of_another():
    def body(scope):
        def wait():
            scope.allgather(0, None)
            return scope.seconds_waited

        before = scope.seconds_waited
        assert on_another_thread(wait) > 0
        assert scope.seconds_waited == before

    spmd.run_threads(lambda comm: run_query(comm, body), 2)


def test_misuse_of_an_exchange_does_not_reach_the_progress_thread():
    def body(scope):
        with pytest.raises(ValueError, match="negative"):
            scope.exchange(-1, print)
        exchange = scope.exchange(0, print)
        exchange.finish()
        with pytest.raises(RuntimeError, match="already finished"):
            exchange.finish()

    spmd.run_threads(lambda comm: run_query(comm, body), 2)


@pytest.mark.parametrize("fails", [False, True])
def test_a_finished_query_holds_on_to_nothing(fails):
    class Store(list):
        def deliver(self, source, frame):
            self.append(frame)

    def program(comm):
        scope, store = open_query(comm), Store()
        scope.enter(QUERY, None)
        scope.on_failure(store.clear)
        scope.exchange(0, store.deliver).send(numbers(100_000), [0, 1])
        alive = weakref.ref(store)
        del store
        comm.barrier()
        if fails:
            with pytest.raises(spmd.QueryCancelledError):
                scope.finish(spmd.QueryCancelledError())
        else:
            scope.finish(None)
        eventually(lambda: alive() is None)

    spmd.run_threads(program, 2)


def test_ten_thousand_queries_leave_threads_files_and_memory_flat():
    def program(comm):
        def body(scope, number):
            if number % 10 == 0 and comm.rank == number // 10 % 2:
                raise ValueError(number)

        def census(queries):
            for number in range(queries):
                try:
                    with spmd.collective_id_scope(comm, "step"), spmd.reserve_op_id(comm):
                        run_query(comm, lambda scope, number=number: body(scope, number))
                except ValueError:
                    assert number % 10 == 0
            both.wait()
            eventually(lambda: records_held(comm) == 0)
            both.wait()
            gc.collect()
            counts = threading.active_count(), len(os.listdir("/dev/fd")), sys.getallocatedblocks()
            both.wait()
            return counts

        # Bounded caches fill with about 700 blocks, most of them in the first few thousand queries.
        return census(3000), census(10_000)

    both = threading.Barrier(2, timeout=100)
    (threads, files, blocks), after = spmd.run_threads(program, 2)[0]
    assert after[0] <= threads
    assert after[1] <= files + 1
    assert after[2] - blocks < 1000


def test_frames_are_delivered_while_polars_only_thread_is_blocked():
    source = """
        import threading
        import polars as pl
        import polars_spmd as spmd
        from tests.collectives.frames import every_dtype
        from tests.collectives.support import run_query, wait_for

        frame = every_dtype().sample(60_000, with_replacement=True)
        delivered = threading.Event()

        def body(scope):
            exchange = scope.exchange(0, lambda source, frame: delivered.set())

            def block(column):
                scope.allgather(1, "blocked")
                wait_for(delivered)
                return column

            if scope.rank == 0:
                blocked = pl.col("a").map_batches(block, pl.Int64, is_elementwise=True)
                pl.LazyFrame({"a": [1]}).select(blocked, b=pl.col("a") + 1).collect()
            else:
                scope.allgather(1, None)
                exchange.send(frame, [0])
            exchange.finish()

        run_query(spmd.world(), body)
    """
    assert run_script(source, 2, env={"POLARS_MAX_THREADS": "1"}).stderr == ""


def test_a_frame_over_two_gibibytes_arrives():
    source = """
        import polars as pl
        import polars_spmd as spmd
        from tests.collectives.support import numbers

        comm, chunk = spmd.world(), numbers(1 << 20)
        # The chunks share their memory, so only the receiver needs that much.
        frame = comm.broadcast(pl.concat([chunk] * 257, rechunk=False))
        assert frame.estimated_size() > 2**31
        assert frame["n"].sum() == 257 * chunk["n"].sum()
        assert frame.tail(chunk.height).equals(chunk)
    """
    assert run_script(source, 2, timeout=100).stderr == ""
