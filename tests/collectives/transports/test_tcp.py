"""What only the TCP transport has to do: admit the right peers, notice breaks, and clean up."""

import contextlib
import ctypes
import os
import random
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import polars_spmd as spmd
from polars_spmd.collectives.api.communicator import endpoint_of
from polars_spmd.collectives.bootstrap import launch
from polars_spmd.collectives.bootstrap.tcp_job import Listener, disconnect, report_lost
from polars_spmd.collectives.transports import tcp_frames
from polars_spmd.collectives.transports.tcp import PortProbe
from tests.collectives.support import PATIENCE, eventually
from tests.collectives.tcp_ranks import SECRET, on_each, run_on_tcp, tcp_transports


@pytest.fixture
def pair():
    listeners = [Listener(), Listener()]
    yield listeners
    for listener in listeners:
        listener.close()


def connect(listeners, rank, *, secret=SECRET, name="tcp", timeout=PATIENCE, contacts=None):
    contacts = contacts or [each.contact for each in listeners]
    return listeners[rank].connect(rank, contacts, secret, name, timeout)


def dial(listener):
    return socket.create_connection(listener.contact, PATIENCE)


def read_to_the_end(sock):
    received = b""
    with sock, contextlib.suppress(ConnectionError):
        while chunk := sock.recv(1 << 16):
            received += chunk
    return received


def ranks_of(comm):
    return comm.allgather(comm.rank)


def main_socket(comm, peer):
    return endpoint_of(comm).progress._transport._peers[peer].main.socket


def test_strangers_are_dropped_before_and_after_the_ranks_connect(pair):
    def talk_nonsense():
        for nonsense in (
            random.Random(0).randbytes(5000),
            b"".join(tcp_frames.frames_of(b"x" * 99, ())),
        ):
            stranger = dial(pair[0])
            with contextlib.suppress(ConnectionError):
                stranger.sendall(nonsense)
            read_to_the_end(stranger)

    def job(comm):
        talk_nonsense()
        return ranks_of(comm), {each.state for each in comm.health()} - {"silent"}

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(lambda: (comm := connect(pair, 0), job(comm)))
        silent = [dial(pair[0]) for _ in range(100)]  # More than the listener keeps.
        dial(pair[0]).close()
        talk_nonsense()
        second = pool.submit(lambda: (comm := connect(pair, 1), job(comm)))
        results = [first.result(), second.result()]
    for stranger in silent:
        read_to_the_end(stranger)
    for comm, result in results:
        disconnect(comm)
        assert result == ([0, 1], {"alive"})


@pytest.mark.parametrize("wrong", [{"secret": b"a guess"}, {"name": "another group"}])
def test_a_rank_that_cannot_prove_the_secret_does_not_take_the_real_ones_place(pair, wrong):
    impostor = [pair[0], Listener()]
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(connect, pair, 0)
        with pytest.raises(spmd.RankLostError, match=r"cannot reach rank 0 at .*another secret"):
            connect(impostor, 1, **wrong)
        comms = [connect(pair, 1), first.result()]
    assert [comm.rank for comm in comms] == [1, 0]
    for comm in comms:
        disconnect(comm)


def test_a_listener_without_the_secret_learns_nothing_that_it_can_use(pair):
    with socket.create_server(("127.0.0.1", 0)) as fake, ThreadPoolExecutor(2) as pool:
        real = pool.submit(connect, pair, 0)
        contacts = [fake.getsockname(), pair[1].contact]
        victim = pool.submit(connect, pair, 1, contacts=contacts)
        caught, _ = fake.accept()
        caught.sendall(bytes(64))
        with pytest.raises(spmd.RankLostError, match="another secret"):
            victim.result()
        said = read_to_the_end(caught)
        assert said
        assert SECRET not in said

        replay = dial(pair[0])
        replay.sendall(said)
        assert read_to_the_end(replay)[32:] == bytes(32)
        pair[0].close()
        with pytest.raises(spmd.SPMDError, match=r"listener was closed while .* with rank 1"):
            real.result()


def test_a_rank_that_cannot_be_reached_is_named(pair):
    with pytest.raises(spmd.CollectiveTimeoutError, match=rf"rank 1 \({pair[1].contact}\)"):
        connect(pair, 0, timeout=0.05)
    # Bound but not listening: it refuses, and no other process can have its port meanwhile.
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(spmd.RankLostError, match=r"cannot reach rank 0 at .*refused"):
            connect(pair, 1, contacts=[deaf.getsockname(), pair[1].contact])


def test_ranks_with_different_versions_are_refused(pair, monkeypatch):
    monkeypatch.setattr(launch, "_versions", lambda: str(threading.get_ident()))

    def join(rank):
        with pytest.raises(spmd.CollectiveMismatchError, match="same versions"):
            connect(pair, rank)

    on_each(join, 2)


def test_the_address_and_ports_can_be_chosen(pair):
    taken = pair[0].contact.port
    with pytest.raises(spmd.SPMDError, match="are taken"):
        Listener(ports=range(taken, taken + 1))
    ports = range(taken, taken - 200, -1)
    listeners = [Listener(ports=ports), Listener("localhost", ports)]
    assert all(each.contact.port in ports[1:] for each in listeners)
    assert run_on_tcp(ranks_of, 2, listeners) == [[0, 1]] * 2


def test_bad_arguments_are_refused(pair):
    for ports in (range(0), range(65_000, 70_000), (5000, 6000)):
        with pytest.raises(ValueError, match="ports must be a range"):
            Listener(ports=ports)
    with pytest.raises(ValueError, match="other ranks cannot connect"):
        Listener("0.0.0.0")
    with pytest.raises(ValueError, match="secret"):
        connect(pair, 0, secret=b"")
    with pytest.raises(ValueError, match="this listener's contact"):
        connect(pair, 0, contacts=[pair[1].contact, pair[0].contact])
    pair[0].close()
    with pytest.raises(spmd.SPMDError, match="closed or in use"):
        connect(pair, 0)


def test_a_packet_over_the_frame_limit_arrives(monkeypatch):
    monkeypatch.setattr(tcp_frames, "MAX_FRAME_BYTES", 70_000)
    header, payload = (random.Random(seed).randbytes(200_001) for seed in range(2))
    sender, receiver = tcp_transports(2)
    sender.send(1, header, [payload[:5], b"", memoryview(payload)[5:]])
    sender.send(1, b"next", [])
    packets = []
    eventually(lambda: sender.poll() or packets.extend(receiver.poll()) or len(packets) == 2)
    assert packets == [(0, header, payload), (0, b"next", b"")]
    sender.abort()
    receiver.abort()


@pytest.mark.parametrize(
    "damage",
    [
        lambda sock: sock.sendall(b"not the start of a frame"),
        lambda sock: sock.sendall(struct.pack("<4sII", b"spm.", 0, 0xFFFF_FFFF)),
        lambda sock: sock.sendall(b"".join(tcp_frames.frames_of(b"\xc1 is not a message", ()))),
        lambda sock: sock.shutdown(socket.SHUT_RDWR),
    ],
    ids=["garbage", "oversized", "undecodable", "cut"],
)
def test_a_damaged_connection_is_a_lost_rank_and_only_one_side_goes_on(damage):
    is_idle = threading.Barrier(2, timeout=PATIENCE)

    def job(comm):
        is_idle.wait()
        if comm.rank == 1:
            endpoint_of(comm).progress.post(damage, main_socket(comm, 0))
        with pytest.raises(spmd.RankLostError):
            comm.recv(1 - comm.rank)
        try:
            return comm.shrink().size
        except spmd.RankLostError:
            return 0

    assert sum(run_on_tcp(job, 2)) <= 1


def reset(sock):
    """Ends the connection with a reset, and keeps the descriptor: `connect` with no family."""
    assert ctypes.CDLL(None).connect(sock.fileno(), bytes(16), 16) == 0


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    ("damage", "refuses"),
    [(reset, False), (reset, True), (lambda sock: sock.shutdown(socket.SHUT_RDWR), False)],
    ids=["reset", "reset, and new connections refused", "closed"],
)
def test_live_ranks_whose_connections_end_do_not_both_go_on(monkeypatch, damage, refuses, ranks):
    if refuses:
        monkeypatch.setattr(PortProbe, "is_refused", lambda _: True)
    is_idle = threading.Barrier(ranks, timeout=PATIENCE)

    def cut(transport):
        for peer in transport._peers.values():
            damage(peer.main.socket)
            damage(peer.side.socket)

    def job(comm):
        progress = endpoint_of(comm).progress
        is_idle.wait()
        if comm.rank == 1:
            progress.post(cut, progress._transport)
        with pytest.raises(spmd.RankLostError, match="has lost its connection"):
            comm.recv(0 if comm.rank == 1 else 1)
        with contextlib.suppress(spmd.RankLostError):
            return comm.shrink().allgather(comm.rank)

    others = [0, 2][: ranks - 1]
    assert run_on_tcp(job, ranks) == [others, None, others][:ranks]


def test_disconnecting_fails_pending_calls_here_and_loses_the_rank_elsewhere():
    def job(comm):
        if comm.rank == 1:
            with ThreadPoolExecutor(1) as pool:
                pending = pool.submit(comm.recv, 0)
                eventually(endpoint_of(comm).channel.point_to_point.is_waiting)
                disconnect(comm)
                return type(pending.exception(PATIENCE))
        with pytest.raises(spmd.RankLostError, match="rank 1 has died or disconnected"):
            comm.recv(1)
        return None

    assert run_on_tcp(job, 2) == [None, spmd.SPMDError]


def test_an_abandoning_rank_hangs_up_without_hiding_its_error():
    def job(comm):
        if comm.rank == 1:
            launch.abandon(comm, KeyError("the cause"))
            assert endpoint_of(comm).progress.join(PATIENCE)
            return
        eventually(lambda: comm.health()[1].state == "lost")
        with pytest.raises(KeyError, match="the cause"):
            comm.barrier()

    run_on_tcp(job, 3)


def test_a_process_can_hold_several_groups():
    def job(outer):
        return run_on_tcp(ranks_of, 2), ranks_of(outer)

    assert run_on_tcp(job, 2) == [([[0, 1]] * 2, [0, 1])] * 2


def _close_in_turn(comm):
    derived = comm.split(0)
    comm.close()
    assert ranks_of(derived) == list(range(comm.size))
    derived.close()


def _close_after_a_loss(comm):
    report_lost(comm, comm.size - 1, "is said to be dead")
    with contextlib.suppress(spmd.RankLostError):
        comm.shrink().close()
    comm.close()


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    "end",
    [
        _close_in_turn,
        _close_after_a_loss,
        lambda comm: launch.abandon(comm, KeyError()),
        disconnect,
    ],
)
def test_the_last_communicator_takes_sockets_threads_and_port_with_it(end, ranks):
    def open_files():
        found = set()
        for number in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                found.add((number, os.readlink(f"/proc/self/fd/{number}")))
        return {each for each in found if "socket" in each[1] or "eventpoll" in each[1]}

    before = open_files()
    listeners = [Listener() for _ in range(ranks)]
    all_connected = threading.Barrier(ranks, timeout=PATIENCE)

    def job(rank):
        comm = connect(listeners, rank)
        all_connected.wait()
        end(comm)
        assert endpoint_of(comm).progress.join(PATIENCE)
        return comm

    comms = on_each(job, ranks)
    assert open_files() <= before
    assert all(endpoint_of(comm).channel.broken for comm in comms)
