"""The sizes at which the ring overtakes the trees, on TCP ranks that are processes.

python -m benchmarks.array_crossovers --ranks 4 8
unshare --map-root-user --net python -m benchmarks.array_crossovers --ranks 4 8 --link 1gbit

With `--link`, each rank is a host of its own: a network namespace behind a link of that rate.
"""

import argparse
import ctypes
import multiprocessing
import os
import secrets
import socket
import subprocess
from functools import partial
from multiprocessing.connection import Connection

import numpy as np

from benchmarks.arrays import median_seconds_in_turns
from benchmarks.tables import print_table
from polars_spmd.collectives.algorithms import places
from polars_spmd.collectives.bootstrap.tcp_job import Listener

CLONE_NEWNET = 0x40000000


def configure(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


def shaped(device: str, rate: str) -> str:
    return f"tc qdisc add dev {device} root tbf rate {rate} burst 70kb limit 8mb"


def become_a_host(rank: int, rate: str, pipe: Connection) -> str:
    """Returns its address."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    pipe.send(os.getpid())
    pipe.recv()
    address = f"10.0.0.{rank + 1}"
    configure(f"ip address add {address}/24 dev nic", "ip link set nic up", shaped("nic", rate))
    places.this_host = lambda: places._digest(address)
    return address


def plug_in(rate: str, pipe: Connection) -> None:
    port = f"port{(pid := pipe.recv())}"
    configure(
        f"ip link add name {port} type veth peer name nic netns {pid}",
        f"ip link set {port} master switch up",
        shaped(port, rate),
    )
    pipe.send(None)


def run(rank: int, pipe: Connection, secret: bytes, options: argparse.Namespace) -> None:
    listener = Listener(options.link and become_a_host(rank, options.link, pipe))
    pipe.send(listener.contact)
    comm = listener.connect(rank, pipe.recv(), secret, "benchmark", 60.0)
    rows = []
    for kibibytes in options.kibibytes:
        collective = partial(getattr(comm, options.collective), np.ones(kibibytes << 7))
        actions = {
            str(each): partial(collective, algorithm=each) for each in ("ring", "tree", None)
        }
        seconds = median_seconds_in_turns(comm, actions, options.runs)
        rows.append([str(kibibytes), *(f"{each * 1e3:.2f}" for each in seconds.values())])
    if rank == 0:
        print_table([f"{comm.size} ranks, KiB", "ring, ms", "tree, ms", "chosen, ms"], rows)
    comm.close()


def launch(ranks: int, options: argparse.Namespace) -> None:
    context, secret = multiprocessing.get_context("spawn"), secrets.token_bytes(32)
    pipes, processes = [], []
    for rank in range(ranks):
        here, there = context.Pipe()
        pipes.append(here)
        processes.append(context.Process(target=run, args=(rank, there, secret, options)))
        processes[-1].daemon = True
        processes[-1].start()
        there.close()
    for pipe in pipes if options.link else ():
        plug_in(options.link, pipe)
    contacts = [pipe.recv() for pipe in pipes]
    for pipe in pipes:
        pipe.send(contacts)
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit("A rank has failed; see above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8])
    parser.add_argument("--kibibytes", type=int, nargs="+", default=[4, 16, 64, 256, 1024, 4096])
    parser.add_argument("--collective", default="allreduce")
    parser.add_argument("--link", help="a rate as tc writes it, such as 1gbit")
    parser.add_argument("--runs", type=int, default=9)
    options = parser.parse_args()
    if options.link:
        if any(name != "lo" for _, name in socket.if_nameindex()):
            parser.error("--link needs an empty network namespace: start it through unshare")
        configure("ip link add name switch up type bridge")
    for ranks in options.ranks:
        launch(ranks, options)


if __name__ == "__main__":
    main()
