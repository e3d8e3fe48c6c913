"""Ranks on TCP that are real processes, and are killed, frozen or kept busy."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
from contextlib import contextmanager

import pytest

import polars_spmd as spmd
from polars_spmd.collectives.api.communicator import endpoint_of
from polars_spmd.collectives.bootstrap import launch
from polars_spmd.collectives.bootstrap.tcp_job import Listener
from tests.collectives.support import PATIENCE, eventually, numbers, tuned
from tests.collectives.tcp_ranks import SECRET

# Forks of one fresh interpreter, which imports Polars once for all of them.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__])


def _be_a_rank(rank, pipe, job, lost_after):
    launch._settings = tuned(lost_after=lost_after)
    listener = Listener()
    pipe.send(listener.contact)
    comm = listener.connect(rank, pipe.recv(), SECRET, "tcp", PATIENCE)
    pipe.send("connected")
    pipe.recv()
    pipe.send(job(comm, pipe))
    pipe.recv()


class Ranks:
    def __init__(self):
        self.processes, self.pipes = [], []

    def hear(self, *ranks):
        for rank in ranks:
            assert self.pipes[rank].poll(PATIENCE), f"rank {rank} says nothing"
        return [self.pipes[rank].recv() for rank in ranks]

    def tell(self, message):
        for pipe in self.pipes:
            pipe.send(message)

    def signal(self, rank, number):
        os.kill(self.processes[rank].pid, number)


@contextmanager
def running(job, size, lost_after=45.0):
    """Each rank runs `job(comm, pipe)`, and sends the result through its pipe."""
    ranks = Ranks()
    try:
        for rank in range(size):
            here, there = _PROCESSES.Pipe()
            process = _PROCESSES.Process(target=_be_a_rank, args=(rank, there, job, lost_after))
            process.start()
            there.close()
            ranks.processes.append(process)
            ranks.pipes.append(here)
        ranks.tell(ranks.hear(*range(size)))
        ranks.hear(*range(size))
        ranks.tell("go")
        yield ranks
    finally:
        for process in ranks.processes:
            process.kill()
            process.join()


def hold_the_interpreter_lock(seconds):
    deadline = time.monotonic() + seconds
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))
    assert time.monotonic() >= deadline


def gather_among_survivors(comm):
    """The old ranks of those that are left, and their communicator's ID."""
    rank = comm.rank
    while True:
        try:
            return comm.allgather(rank), endpoint_of(comm).name
        except spmd.RankLostError:
            comm = comm.shrink()


def shuffle_until_two_have_died(comm, pipe):
    rows = numbers(300_000)
    comm.shuffle(rows, "n")
    pipe.send("shuffling")
    with pytest.raises(spmd.RankLostError, match="rank 0 has died"):
        list(iter(lambda: comm.shuffle(rows, "n").height, None))
    if comm.rank == 2:
        eventually(lambda: len(endpoint_of(comm).progress.node.shrinks))
        pipe.send("the others are shrinking")
        threading.Event().wait()
    return gather_among_survivors(comm), [each.state == "lost" for each in comm.health()]


def test_survivors_go_on_when_rank_0_is_killed_in_a_shuffle_and_another_in_the_shrink():
    with running(shuffle_until_two_have_died, 4) as ranks:
        ranks.hear(0, 1, 2, 3)
        ranks.signal(0, signal.SIGKILL)
        ranks.hear(2)
        ranks.signal(2, signal.SIGKILL)
        expected = ([1, 3], "tcp/shrink#0"), [True, False, True, False]
        assert ranks.hear(1, 3) == [expected] * 2


def die_as_rank_0(comm, pipe):
    if comm.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return gather_among_survivors(comm)[0]


def test_the_second_of_two_ranks_goes_on_when_the_first_has_really_died():
    with running(die_as_rank_0, 2) as ranks:
        assert ranks.hear(1) == [[1]]


def fork_and_die(comm, pipe):
    if comm.rank == 1:
        if os.fork() == 0:
            pipe.poll(PATIENCE * 2)  # Outlives its parent, until the test closes the pipe.
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(spmd.RankLostError, match="rank 1 has died"):
        comm.barrier()
    return "noticed"


def test_a_forked_child_does_not_hide_its_parents_death():
    with running(fork_and_die, 2) as ranks:
        assert ranks.hear(0) == ["noticed"]
        ranks.pipes[1].close()


def freeze_ranks_1_and_2(comm, pipe):
    if comm.rank not in (1, 2):
        return gather_among_survivors(comm)[0]
    os.kill(os.getpid(), signal.SIGSTOP)
    with pytest.raises(spmd.RankLostError) as caught:
        gather_among_survivors(comm)
    return str(caught.value)


def test_frozen_neighbours_are_both_lost_and_get_an_error_when_they_wake():
    with running(freeze_ranks_1_and_2, 4, lost_after=1.5) as ranks:
        assert ranks.hear(0, 3) == [[0, 3]] * 2
        for rank in (0, 3):
            ranks.signal(rank, signal.SIGKILL)
        for rank in (1, 2):
            ranks.signal(rank, signal.SIGCONT)
            assert "so the others go on without it" in ranks.hear(rank)[0]


def stay_busy_while_the_watcher_dies(comm, pipe):
    if comm.rank == 0:
        pipe.send("busy")
        hold_the_interpreter_lock(3)
    if comm.rank == 1:
        threading.Event().wait()
    return gather_among_survivors(comm)[0]


def test_a_rank_that_holds_the_interpreter_lock_is_not_lost_even_if_its_watcher_dies():
    with running(stay_busy_while_the_watcher_dies, 3, lost_after=1.5) as ranks:
        ranks.hear(0)
        ranks.signal(1, signal.SIGKILL)
        assert ranks.hear(0, 2) == [[0, 2]] * 2
