"""What a launcher starts for each rank on other hosts. It starts that rank's worker, and the next.

A launcher would end the whole job if a worker that it had started itself were killed. This module
imports only the standard library.
"""

import os
import socket
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from polars_spmd.engine.host.capacity import usable_cores
from polars_spmd.engine.launcher.keeper import own_rank
from polars_spmd.engine.process import children, streams
from polars_spmd.engine.process.variables import belongs_to_host


def keep(driver: Mapping[str, Any]) -> None:
    """Returns once the driver has closed the connection, or has gone."""
    try:
        stream = streams.dial(driver, int(own_rank()), is_keeper=True)
    except (OSError, EOFError) as error:
        sys.exit(
            f"polars-spmd: {socket.gethostname()} cannot reach the driver at {driver['address']} "
            f"port {driver['port']} ({error}); give the engine an address= that it can"
        )
    workers: dict[int, children.ChildProcess] = {}
    sending = threading.Lock()

    def report_end(number: int, worker: children.ChildProcess) -> None:
        status = worker.wait(None)
        with sending, suppress(OSError):
            stream.send((number, status))

    with suppress(OSError, EOFError):
        stream.send((socket.gethostname(), usable_cores()))
        while True:
            number, request = stream.receive()
            if request is None:
                if worker := workers.pop(number, None):
                    worker.kill()
                continue
            own = {name: value for name, value in os.environ.items() if belongs_to_host(name)}
            worker = workers[number] = children.ChildProcess(
                request["command"], request["env"] | own
            )
            threading.Thread(target=report_end, args=(number, worker), daemon=True).start()
    for worker in workers.values():
        worker.wait(children.GRACE)
        worker.kill()
