"""What every transport must do. Each check runs on every rank of a group of three.

`TRANSPORT_CHECKS` take the bare transport; `COLLECTIVE_CHECKS` take a communicator built on it.
"""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.collectives.api.communicator import endpoint_of
from tests.collectives.algorithms.items import assert_items_arrive, mixed_item
from tests.collectives.frames import every_dtype
from tests.collectives.support import eventually, numbers, records_held, run_query

RANKS = 3
LARGE = 600_000  # Rows: several pieces, and more than a stream sends without credit.


def _peers(transport):
    return [rank for rank in range(transport.size) if rank != transport.rank]


def _receive(transport, count):
    packets = []

    def has_all():
        packets.extend(transport.poll())
        return len(packets) >= count and not transport.is_transferring()

    eventually(has_all)
    assert len(packets) == count
    return packets


def packets_keep_their_order_whatever_their_size(transport):
    sizes = [0, 3_000_000, 1, 16_384, 16_385, 0, 200_000, 5] * 3

    def payload(source, serial):
        return random.Random(source * 1000 + serial).randbytes(sizes[serial])

    for serial in range(len(sizes)):
        for peer in _peers(transport):
            transport.send(peer, b"%d" % serial, [payload(transport.rank, serial)])
    packets = _receive(transport, len(sizes) * (transport.size - 1))
    for peer in _peers(transport):
        received = [(each.header, each.payload) for each in packets if each.source == peer]
        assert received == [(b"%d" % n, payload(peer, n)) for n in range(len(sizes))]


def parts_arrive_joined(transport):
    large = random.Random(0).randbytes(100_000)
    parts = [b"a", b"", memoryview(large)[10:], large, b"b", b"c", memoryview(large)[:5]]
    for peer in _peers(transport):
        transport.send(peer, b"h" * 100_000, parts)
    for packet in _receive(transport, transport.size - 1):
        assert (packet.header, packet.payload) == (b"h" * 100_000, b"".join(parts))


def sending_does_not_wait_for_the_receiver(transport):
    # Every rank sends far more than any library buffers before it first reads.
    chunk = bytes(1 << 20)
    for _ in range(20):
        for peer in _peers(transport):
            transport.send(peer, b"", [chunk])
    assert all(each.payload == chunk for each in _receive(transport, 20 * (transport.size - 1)))


def closing_drops_unread_packets(transport):
    if transport.rank == 0:
        transport.send(1, b"unread", [bytes(1 << 20)])
    elif transport.rank == 2:
        assert transport.poll() == []


def small_values(comm):
    assert comm.allgather({"rank": comm.rank}) == [{"rank": rank} for rank in range(comm.size)]
    assert comm.gather(comm.rank, root=1) == ([0, 1, 2] if comm.rank == 1 else None)
    assert comm.broadcast(f"from {comm.rank}", root=2) == "from 2"
    assert comm.allgather(None) == [None] * comm.size


def large_values_beside_small_ones(comm):
    frames = [numbers(LARGE), numbers(0), numbers(3)]
    for got, expected in zip(comm.allgather(frames[comm.rank]), frames, strict=True):
        assert_frame_equal(got, expected)
    gathered = comm.gather(frames[comm.rank], root=2)
    assert gathered is None or [frame.height for frame in gathered] == [LARGE, 0, 3]
    array = np.asfortranarray(np.arange(3_000_000.0).reshape(1000, -1))
    got = comm.broadcast(array if comm.rank == 1 else None, root=1)
    assert np.array_equal(got, array)
    assert got.flags.writeable


def each_item_reaches_the_rank_it_is_for(comm):
    assert_items_arrive(comm, lambda source, target: (source, target))
    for shift in range(0, 12, 4):
        assert_items_arrive(comm, partial(mixed_item, shift=shift))
    rows = np.arange(6).reshape(3, 2)
    assert np.array_equal(comm.scatter(rows, root=1), rows[comm.rank])
    assert np.array_equal(comm.alltoall(rows + comm.rank), rows[comm.rank] + [[0], [1], [2]])


def an_item_that_cannot_be_sent_fails_on_all(comm):
    items = [threading.Lock() if comm.rank == 1 else 0, None, numbers(LARGE)]
    with pytest.raises(TypeError, match="rank 1"):
        comm.alltoall(items)
    with pytest.raises(TypeError, match="rank 1"):
        comm.scatter(items, root=1)
    assert comm.alltoall([comm.rank] * 3) == [0, 1, 2]


def every_dtype_survives(comm):
    frame = every_dtype()
    for got in comm.allgather(frame):
        assert_frame_equal(got, frame, check_exact=True)
    assert [got.shape for got in comm.allgather(pl.DataFrame(height=4))] == [(4, 0)] * comm.size


def shuffle_brings_equal_keys_together(comm):
    def operand(rank):
        rows = [LARGE, 0, 1000][rank]
        return numbers(rows, rank * LARGE).with_columns(key=pl.col("n") % 997)

    mine = comm.shuffle(operand(comm.rank), "key")
    assert mine["n"].is_sorted()
    operands = comm.allgather(mine)
    assert all(each.height for each in operands)
    assert sum(each["key"].n_unique() for each in operands) == 997
    assert_frame_equal(pl.concat(operands).sort("n"), pl.concat(map(operand, range(comm.size))))


def nested_categoricals_meet_whatever_their_codes(comm):
    words = [f"word {number}" for number in range(60)]
    random.Random(comm.rank).shuffle(words)
    frame = pl.DataFrame({"flat": pl.Series(words, dtype=pl.Categorical)}).with_columns(
        list=pl.concat_list("flat"),
        array=pl.concat_arr("flat"),
        struct=pl.struct(inner=pl.concat_list("flat")),
    )
    if hasattr(pl, "Map"):  # Polars 1 has no maps.
        entries = pl.concat_list(pl.struct(key="flat", value=1))
        frame = frame.with_columns(
            map=entries.cast(pl.Map(pl.Categorical, pl.Int32)),
            extension=pl.col("list").ext.to(pl.Extension("words", pl.List(pl.Categorical))),
        )
    for key in frame.columns:
        counts = comm.shuffle(frame, key)["flat"].cast(pl.String).value_counts()["count"]
        assert set(counts) <= {comm.size}, key


def keys_of_every_dtype_meet(comm):
    frame = every_dtype()
    for key in frame.columns:
        mine = comm.shuffle(frame.select(key).with_row_index(), key)
        assert set(mine["index"].value_counts()["count"]) <= {comm.size}, key


def sends_are_first_in_first_out(comm):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    buffer = np.arange(500_000)
    for value in (1, numbers(LARGE), buffer[:300_000], buffer[200_000:], "last"):
        comm.send(value, after)
    buffer[:] = 0
    assert comm.recv(before) == 1
    assert_frame_equal(comm.recv(before), numbers(LARGE))
    assert np.array_equal(comm.recv(before), np.arange(300_000))
    assert np.array_equal(comm.recv(before), np.arange(200_000, 500_000))
    assert comm.recv(before) == "last"


def split_groups_by_colour_and_orders_by_key(comm):
    part = comm.split(comm.rank % 2, key=-comm.rank)
    assert part.allgather(comm.rank) == ([1] if comm.rank == 1 else [2, 0])
    part.close()
    pair = comm.split(None if comm.rank == 0 else 7)
    assert (pair is None) if comm.rank == 0 else (pair.allgather(comm.rank) == [1, 2])


def an_error_on_one_rank_is_raised_on_all(comm):
    def strict_cast(scope):
        frame = pl.DataFrame({"text": ["x" if comm.rank == 1 else "1"]}).cast(pl.Int8)
        return scope.allgather(0, frame)

    with pytest.raises(pl.exceptions.InvalidOperationError, match="rank 1"):
        run_query(comm, strict_cast)
    assert run_query(comm, lambda scope: scope.allgather(0, comm.rank)) == [0, 1, 2]


def different_collectives_are_a_mismatch(comm):
    call = comm.barrier if comm.rank == 1 else lambda: comm.allgather(1)
    with pytest.raises(spmd.CollectiveMismatchError, match="rank 1: barrier"):
        call()
    assert comm.allgather(comm.rank) == [0, 1, 2]


def a_slow_rank_gets_each_operations_own_result(comm):
    """Rank 1 starts nothing until the others have entered a hundred collectives each."""
    ids = []
    for _ in range(100):
        with spmd.reserve_op_id(comm) as op_id:
            ids.append(op_id)

    def gather(number):
        return comm.allgather((number, comm.rank), op_id=ids[number])

    if comm.rank == 1:
        assert [comm.recv(0), comm.recv(2)] == ["ahead", "ahead"]
        results = [gather(number) for number in reversed(range(100))][::-1]
    else:
        with ThreadPoolExecutor(100) as pool:
            futures = [pool.submit(gather, number) for number in range(100)]
            eventually(lambda: records_held(comm) >= 300)
            comm.send("ahead", 1)
            results = [future.result() for future in futures]
    assert results == [[(number, rank) for rank in range(3)] for number in range(100)]


def queries_started_in_any_order_get_their_own_data(comm):
    """64 queries on 64 threads, of which every fourth fails on one rank."""
    results = {}

    def query(number):
        def body(scope):
            if number % 4 == 0 and comm.rank == number % comm.size:
                raise KeyError(number)
            return scope.allgather(0, (number, comm.rank))

        try:
            results[number] = run_query(comm, body, fingerprint=f"plan {number}")
        except KeyError as error:
            results[number] = error.args

    threads = [threading.Thread(target=query, args=(number,)) for number in range(64)]
    random.Random(comm.rank).shuffle(threads)
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {
        number: [(number, rank) for rank in range(3)] if number % 4 else (number,)
        for number in range(64)
    }


def health_hears_from_every_rank_when_asked(comm):
    asked = time.time()
    eventually(lambda: all(each.last_heard > asked + 0.05 for each in comm.health()))
    assert [each.rank for each in comm.health()] == [0, 1, 2]
    eventually(lambda: {(each.state, each.reason) for each in comm.health()} == {("alive", None)})
    comm.barrier()


def shrinking_without_a_loss_keeps_all_ranks_or_is_refused(comm):
    if endpoint_of(comm).progress.node.survives_loss:
        assert comm.shrink().allgather(comm.rank) == [0, 1, 2]
    else:
        with pytest.raises(spmd.SPMDError, match="an MPI job cannot go on"):
            comm.shrink()
    comm.barrier()


TRANSPORT_CHECKS = [
    packets_keep_their_order_whatever_their_size,
    parts_arrive_joined,
    sending_does_not_wait_for_the_receiver,
    closing_drops_unread_packets,
]
COLLECTIVE_CHECKS = [
    small_values,
    large_values_beside_small_ones,
    each_item_reaches_the_rank_it_is_for,
    an_item_that_cannot_be_sent_fails_on_all,
    every_dtype_survives,
    shuffle_brings_equal_keys_together,
    nested_categoricals_meet_whatever_their_codes,
    keys_of_every_dtype_meet,
    sends_are_first_in_first_out,
    split_groups_by_colour_and_orders_by_key,
    an_error_on_one_rank_is_raised_on_all,
    different_collectives_are_a_mismatch,
    a_slow_rank_gets_each_operations_own_result,
    queries_started_in_any_order_get_their_own_data,
    health_hears_from_every_rank_when_asked,
    shrinking_without_a_loss_keeps_all_ranks_or_is_refused,
]
