"""The least that a `Backend` needs: child processes, called through pipes. Only tests use it."""

import itertools
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from benchmarks.folders import REPOSITORY
from polars_spmd.collectives.bootstrap.rank_process import shared_hash_seed
from polars_spmd.common.errors import RankLostError
from polars_spmd.engine.remote.backend import Backend
from polars_spmd.engine.remote.engine import RemoteEngine
from polars_spmd.engine.remote.worker import CONCURRENT_CALLS, Worker


class PipeEngine(RemoteEngine):
    def __init__(self, ranks, **options):
        super().__init__(ranks, lambda _needs_gpu: PipeBackend(), None, None, 120.0, options)


class PipeBackend(Backend):
    name = "Pipe"

    def start(self, rank, earlier):
        return Child()

    def kill(self, worker):
        worker.process.kill()
        worker.process.wait()

    def call(self, worker, function, *arguments):
        return worker.call(self.dumps((function, arguments)))

    def wait(self, calls, seconds):
        return list(wait(calls, seconds, FIRST_COMPLETED).done)

    def result(self, call, rank):
        if (answer := call.result()) is None:
            raise RankLostError(f"rank {rank} was lost with its process")
        value, error = pickle.loads(answer)
        if error is not None:
            raise error
        return value

    @staticmethod
    def own_address():
        return "127.0.0.1"


class Child:
    """The driver's end of one worker. A call's result is its pickled answer, or `None` if lost."""

    def __init__(self):
        self._pipe, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                cwd=REPOSITORY,
                env=os.environ | shared_hash_seed(),
            )
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._pending, self._is_lost = {}, False
        threading.Thread(target=self._receive, daemon=True).start()

    def call(self, pickled):
        call = Future()
        with self._lock, suppress(OSError):  # `_receive` reports the loss.
            if self._is_lost:
                call.set_result(None)
            else:
                self._pending[number := next(self._numbers)] = call
                self._pipe.send((number, pickled))
        return call

    def _receive(self):
        with suppress(EOFError, OSError):
            while True:
                number, answer = self._pipe.recv()
                self._pending.pop(number).set_result(answer)
        with self._lock:
            self._is_lost = True
            self._pipe.close()
        for call in self._pending.values():
            call.set_result(None)


def serve(pipe):
    worker, pool, lock = Worker(PipeBackend), ThreadPoolExecutor(CONCURRENT_CALLS), threading.Lock()

    def answer(number, pickled):
        try:
            function, arguments = pickle.loads(pickled)
            outcome = PipeBackend.dumps((function(worker, *arguments), None))
        except Exception as error:
            outcome = PipeBackend.dumps((None, error))
        with lock:
            pipe.send((number, outcome))

    with suppress(EOFError, OSError):
        while True:
            pool.submit(answer, *pipe.recv())
    os._exit(0)  # The driver has gone.


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
