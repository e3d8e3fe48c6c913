"""Ranks that talk over loopback, as threads of the test's process."""

from concurrent.futures import ThreadPoolExecutor

from polars_spmd.collectives.bootstrap.tcp_job import Listener, disconnect
from polars_spmd.collectives.transports.tcp import TCPTransport
from polars_spmd.collectives.transports.tcp_handshake import Handshakes
from tests.collectives.support import PATIENCE

SECRET = b"known to the ranks and nobody else"


def on_each(function, ranks):
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(function, range(ranks)))


def tcp_transports(ranks):
    listeners = [Listener() for _ in range(ranks)]
    contacts = [each.contact for each in listeners]

    def connect(rank):
        server = listeners[rank]._server
        sockets = Handshakes(server, rank, contacts, SECRET, "tcp").run(PATIENCE, lambda: False)
        return TCPTransport(rank, sockets, server, contacts)

    return on_each(connect, ranks)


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
