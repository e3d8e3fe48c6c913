"""Agreed errors, mismatches, skipped operations and late ranks."""

import logging
import threading

import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.collectives.bootstrap.launch import duplicate
from polars_spmd.collectives.protocol.ids import Signature
from tests.collectives.support import PATIENCE, eventually, numbers, run_query, wait_for


class NeedsArguments(Exception):
    def __init__(self, path, *, line):
        super().__init__(f"{path}:{line}")
        self.line = line


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


class FailsToLoad:
    def __reduce__(self):
        return int, ("not a number",)


def errors_of(action, ranks=3):
    """What `action(comm)` raises on each rank. The communicator must still work afterwards."""

    def program(comm):
        raised = None
        try:
            action(comm)
        except BaseException as error:
            raised = error
        assert comm.allgather(comm.rank) == list(range(ranks))
        return raised

    return spmd.run_threads(program, ranks)


def errors_of_query(error, culprit=1, ranks=3):
    def body(scope):
        if scope.rank == culprit:
            raise error
        scope.allgather(0, None)

    return errors_of(lambda comm: run_query(comm, body), ranks)


@pytest.mark.parametrize(
    "original",
    [
        KeyError("shop"),
        FileNotFoundError(2, "No such file", "/data/\udcff.parquet"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        ExceptionGroup("several", [ValueError("one")]),
        NeedsArguments("a.csv", line=7),
        Unpicklable(),
        pl.exceptions.ColumnNotFoundError("shop"),
        pl.exceptions.PanicException("index out of bounds"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_every_rank_raises_the_original_type_with_a_note(original):
    errors = errors_of_query(original)
    assert errors[1] is original
    for error in errors:
        assert (type(error), str(error)) == (type(original), str(original))
        assert getattr(error, "line", None) == getattr(original, "line", None)
        (note,) = error.__notes__
        assert note.startswith("Raised on rank 1:\n")
        assert "in body" in note


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_type_that_cannot_be_found_is_a_remote_error_on_every_rank(ranks):
    class Local(Exception):
        pass

    original = Local("only here")
    errors = errors_of_query(original, culprit=0, ranks=ranks)
    assert [type(error) for error in errors] == [spmd.RemoteError] * ranks
    assert str(errors[-1]).endswith("Local: only here")
    assert errors[0].__cause__ is original


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit])
def test_an_interruption_is_a_cancellation_elsewhere(interruption):
    types = [type(error) for error in errors_of_query(interruption())]
    assert types == [spmd.QueryCancelledError, interruption, spmd.QueryCancelledError]


def test_two_ranks_that_fail_at_once_agree_on_one_error():
    all_running = threading.Barrier(3, timeout=PATIENCE)

    def body(scope):
        all_running.wait()
        if scope.rank:
            raise [ValueError, KeyError][scope.rank - 1]("mine")

    for _ in range(10):
        errors = errors_of(lambda comm: run_query(comm, body))
        assert {type(error) for error in errors} in ({ValueError}, {KeyError})


def test_a_value_that_cannot_be_sent_fails_the_collective_everywhere():
    objects = pl.DataFrame({"things": pl.Series([object()], dtype=pl.Object)})
    for value, text in [(threading.Lock(), "pickle"), (objects, "Object"), ([objects], "Object")]:
        errors = errors_of(lambda comm, bad=value: comm.allgather(bad if comm.rank == 2 else 0))
        assert all(type(error) is TypeError and text in str(error) for error in errors)


def test_a_bad_argument_on_one_rank_fails_the_collective_everywhere():
    errors = errors_of(lambda comm: comm.broadcast(0, root=3 * (comm.rank == 1)))
    assert [str(error) for error in errors] == ["root must be a rank from 0 to 2, not 3"] * 3


@pytest.mark.parametrize("ranks", [1, 2, 3, 6])
@pytest.mark.parametrize("collective", ["alltoall", "scatter"])
@pytest.mark.parametrize(
    ("items_for", "kind", "text"),
    [
        (lambda size: [0] * (size + 1), ValueError, "one item for each rank: {size}, not"),
        (lambda size: "x" * size, TypeError, "one item for each rank, not str"),
        (lambda size: dict.fromkeys(range(size)), TypeError, "not dict"),
        (numbers, TypeError, "not DataFrame"),
        (lambda size: None, TypeError, "not NoneType"),
        (lambda size: [pl.DataFrame({"things": [object()]})] * size, TypeError, "Object"),
    ],
    ids=["too many", "str", "dict", "DataFrame", "None", "Object column"],
)
def test_bad_items_on_one_rank_fail_everywhere(items_for, kind, text, collective, ranks):
    def action(comm):
        items = items_for(ranks) if comm.rank == ranks - 1 else range(ranks)
        comm.alltoall(items) if collective == "alltoall" else comm.scatter(items, ranks - 1)

    errors = errors_of(action, ranks)
    assert [type(error) for error in errors] == [kind] * ranks
    assert all(text.format(size=ranks) in str(error) for error in errors)


@pytest.mark.parametrize("ranks", [2, 3, 6])
@pytest.mark.parametrize("collective", ["alltoall", "scatter"])
@pytest.mark.parametrize(
    ("item", "kind", "culprit"), [(threading.Lock(), TypeError, 0), (FailsToLoad(), ValueError, -1)]
)
def test_the_last_item_to_be_sent_or_loaded_can_fail_all(item, kind, culprit, collective, ranks):
    def action(comm):
        items = [numbers(200_000)] * ranks
        if comm.rank == 0:
            items[-1] = item
        getattr(comm, collective)(items)

    errors = errors_of(action, ranks)
    assert [type(error) for error in errors] == [kind] * ranks
    assert all(f"Raised on rank {culprit % ranks}" in error.__notes__[0] for error in errors)


def assert_mismatch(errors, *texts):
    assert [type(error) for error in errors] == [spmd.CollectiveMismatchError] * len(errors)
    for text in texts:
        assert all(text in str(error) for error in errors), errors


def test_different_roots_are_a_mismatch():
    errors = errors_of(lambda comm: comm.gather(0, root=comm.rank), ranks=2)
    assert_mismatch(errors, "rank 0: gather(root=0)", "rank 1: gather(root=1)")
    assert all("`comm.broadcast`" in error.__notes__[0] for error in errors)


@pytest.mark.parametrize("ranks", [2, 3, 6])
@pytest.mark.parametrize(
    ("usual", "odd", "shown"),
    [
        ("scatter", lambda comm, items: comm.scatter(items, root=1), "scatter(root=1)"),
        ("scatter", lambda comm, items: comm.broadcast(items), "broadcast(root=0)"),
        ("scatter", lambda comm, items: comm.alltoall(items), "alltoall"),
        ("alltoall", lambda comm, items: comm.allgather(items), "allgather"),
    ],
)
def test_a_scatter_or_alltoall_that_meets_another_call_is_a_mismatch(usual, odd, shown, ranks):
    def action(comm):
        odd(comm, range(ranks)) if comm.rank == 1 else getattr(comm, usual)(range(ranks))

    assert_mismatch(errors_of(action, ranks), f"rank 1: {shown}", f": {usual}")


def test_shuffles_of_different_schemas_show_the_column():
    def shuffle(comm):
        comm.shuffle(numbers(1).with_columns(v=pl.lit(1, [pl.Int8, pl.Int16][comm.rank])), "n")

    assert_mismatch(errors_of(shuffle, 2), "rank 0: column 'v': Int8", "rank 1: column 'v': Int16")


def test_shuffles_by_different_keys_are_a_mismatch():
    errors = errors_of(lambda comm: comm.shuffle(numbers(9), pl.col("n") % (2 + comm.rank)), 2)
    assert_mismatch(errors, "rank 0: by ", "rank 1: by ")


def test_different_queries_show_their_first_difference():
    def query(comm):
        plan = f"scan\n{'wide ' * 1000}filter > {comm.rank == 2}\nsort {comm.rank == 2}"
        run_query(comm, signature=Signature("query", str(comm.rank == 2), lambda: plan))

    errors = errors_of(query)
    assert_mismatch(errors, "filter > False", "filter > True")
    assert "scan" not in str(errors[0])
    assert "sort" not in str(errors[0])


@pytest.mark.parametrize("odd_rank", [0, 1])
def test_a_query_that_meets_a_scope_is_a_mismatch(odd_rank):
    def action(comm):
        if comm.rank != odd_rank:
            return run_query(comm)
        with spmd.collective_id_scope(comm):
            return run_query(comm)

    assert_mismatch(errors_of(action))


def test_a_query_that_meets_a_collective_is_a_mismatch():
    errors = errors_of(lambda comm: comm.barrier() if comm.rank else run_query(comm), ranks=2)
    assert_mismatch(errors, "rank 0: query", "rank 1: barrier")


@pytest.mark.parametrize("skipper", [0, 2])
def test_a_skipped_collective_never_pairs_with_a_later_one(skipper):
    def action(comm):
        with spmd.collective_id_scope(comm):
            comm.barrier()
            if comm.rank != skipper:
                comm.allgather("skipped by one")

    errors = errors_of(action)
    assert errors.pop(skipper) is None
    assert_mismatch(errors, f"rank {skipper} skipped the operation threads/0/1")
    assert all("`if rank == 0`" in error.__notes__[0] for error in errors)


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("wait", ["barrier", "recv", "nested"])
def test_an_exception_that_leaves_a_scope_fails_it_on_all_ranks(culprit, wait):
    def action(comm):
        with spmd.collective_id_scope(comm, "load"):
            if comm.rank == culprit:
                raise OSError("disk full")
            if wait == "recv":
                comm.recv(culprit)
            with spmd.collective_id_scope(comm, None if wait == "nested" else "inner"):
                comm.barrier()

    errors = errors_of(action)
    assert [type(error) for error in errors] == [OSError] * 3
    assert f"rank {culprit}" in errors[2].__notes__[0]


def test_a_failed_scope_is_remembered_until_a_late_rank_enters_it():
    has_failed_all = threading.Event()

    def program(comm):
        if comm.rank == 0:
            wait_for(has_failed_all)
        for number in range(300):
            with pytest.raises(KeyError) as raised, spmd.collective_id_scope(comm):
                comm.barrier() if comm.rank == 0 else {}[number]
            assert raised.value.args == (number,)
        has_failed_all.set()
        comm.barrier()

    spmd.run_threads(program, 2)


def test_an_exception_before_using_a_reserved_id_reaches_the_others():
    def action(comm):
        with spmd.reserve_op_id(comm) as op_id:
            comm.allgather(1 / comm.rank, op_id=op_id)

    assert [type(error) for error in errors_of(action)] == [ZeroDivisionError] * 3


def test_recv_from_a_rank_that_left_the_scope_is_a_mismatch():
    def action(comm):
        with spmd.collective_id_scope(comm):
            if comm.rank == 0:
                comm.send("only one", 1)
            else:
                assert comm.recv(0) == "only one"
                comm.recv(0)

    assert_mismatch(errors_of(action, 2)[1:], "rank 0 sent nothing more to rank 1")


@pytest.mark.parametrize("late_rank", [0, 2])
def test_a_timeout_says_what_every_rank_is_doing_and_reaches_the_late_one(late_rank):
    has_timed_out = threading.Event()

    def action(comm):
        if comm.rank == late_rank:
            has_timed_out.wait(PATIENCE)
        try:
            comm.barrier()
        finally:
            has_timed_out.set()

    errors = errors_of(lambda comm: action(impatient(comm)))
    assert [type(error) for error in errors] == [spmd.CollectiveTimeoutError] * 3
    report = str(errors[late_rank])
    assert f"waiting for rank {late_rank} in barrier" in report
    assert "rank 1: waiting in barrier" in report
    assert f"rank {late_rank}: in no operation; at {__file__}" in report


def impatient(comm):
    """A duplicate with a short timeout, which making it is not subject to."""
    copy = duplicate(comm, timeout=None)
    copy._timeout = 0.3
    return copy


@pytest.mark.parametrize("ranks", [1, 2])
def test_recv_times_out_and_leaves_the_next_send_alone(ranks):
    def program(comm):
        copy, peer = impatient(comm), (comm.rank + 1) % ranks
        with pytest.raises(spmd.CollectiveTimeoutError, match=f"recv from rank {peer}"):
            copy.recv(peer)
        comm.barrier()
        copy.send("late", peer)
        comm.barrier()
        return copy.recv(peer)

    assert spmd.run_threads(program, ranks) == ["late"] * ranks


def test_a_late_rank_is_logged_and_then_waited_for(tune, caplog):
    tune(late_after=0.1)

    def program(comm):
        if comm.rank == 1:
            eventually(lambda: caplog.records)
        return comm.allgather(comm.rank)

    with caplog.at_level(logging.WARNING, "polars_spmd"):
        assert spmd.run_threads(program, 2) == [[0, 1]] * 2
    (message,) = caplog.messages
    assert "waiting for rank 1 in allgather threads/0" in message
    assert "rank 1: in no operation; at " in message


def test_a_query_that_all_have_entered_never_times_out():
    def program(comm):
        copy = impatient(comm)

        def body(scope):
            # A whole timeout passes on this rank before it reaches the exchange.
            if comm.rank == 1:
                with pytest.raises(spmd.CollectiveTimeoutError):
                    copy.recv(0)
            return scope.allgather(0, comm.rank)

        return run_query(copy, body)

    assert spmd.run_threads(program, 2) == [[0, 1]] * 2
