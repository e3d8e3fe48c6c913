"""What `benchmarks.collectives` measures, on two TCP ranks, and how soon a death is noticed.

python -m benchmarks.collectives_on_tcp
"""

import multiprocessing
import os
import secrets
import signal
import time
from multiprocessing.connection import Connection

import polars_spmd as spmd
from benchmarks.collectives import measure
from polars_spmd.collectives.bootstrap.tcp_job import Listener


def run(rank: int, pipe: Connection, secret: bytes) -> None:
    listener = Listener()
    pipe.send(listener.contact)
    contacts = [pipe.recv()]
    contacts.insert(rank, listener.contact)
    comm = listener.connect(rank, contacts, secret, "benchmark", 60.0)
    measure(comm)
    if rank == 1:
        comm.recv(0)
        pipe.send(time.monotonic())
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        comm.send("die", 1)
        comm.barrier()
    except spmd.RankLostError:
        delay = time.monotonic() - pipe.recv()
        print(f"{'from SIGKILL to RankLostError':<44}{delay * 1e3:>9.0f} ms")
    comm.close()


if __name__ == "__main__":
    processes, secret = multiprocessing.get_context("spawn"), secrets.token_bytes(32)
    here, there = processes.Pipe()
    peer = processes.Process(target=run, args=(1, there, secret))
    peer.start()
    run(0, here, secret)
    peer.join()
