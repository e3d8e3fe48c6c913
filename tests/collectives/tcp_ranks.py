"""Ranks that talk over loopback, as threads of the test's process."""

from concurrent.futures import ThreadPoolExecutor

from polars_spmd.collectives.bootstrap.tcp_job import Listener, disconnect
from tests.collectives.support import PATIENCE

SECRET = b"known to the ranks and nobody else"


def on_each(function, ranks):
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(function, range(ranks)))


def tcp_transports(ranks):
    listeners = [Listener() for _ in range(ranks)]
    contacts = [each.contact for each in listeners]
    return on_each(
        lambda rank: listeners[rank].open_transport(rank, contacts, SECRET, "tcp", PATIENCE), ranks
    )


def run_on_tcp(function, ranks, listeners=None):
    """`function(comm)` of each rank. No rank disconnects before all have returned or one raises."""
    listeners = listeners or [Listener() for _ in range(ranks)]
    contacts = [each.contact for each in listeners]
    comms, errors = [], []

    def run(rank):
        try:
            comms.append(comm := listeners[rank].connect(rank, contacts, SECRET, "tcp", PATIENCE))
            return function(comm)
        except BaseException as error:
            errors.append(error)
            for each in comms:
                disconnect(each)

    results = on_each(run, ranks)
    for comm in comms:
        disconnect(comm)
    if errors:
        raise errors[0]
    return results
