"""Plain sockets against pyzmq, between two processes on loopback, as a transport would use them.

    python -m benchmarks.sockets

Both ends send at once and wait in `poll`. A payload leaves in parts and must arrive as one
`bytes`, which is the only buffer that Polars reads without copying it first.
"""

import io
import multiprocessing
import select
import socket
import statistics
import time
from functools import partial
from multiprocessing.connection import Connection

import zmq

ROUNDS = 5
# A piece of a shuffled frame: four columns.
PIECE = [bytes([column]) * (512 << 10) for column in range(4)]
PIECES = 200
ROUND_TRIPS = 2000


class Plain:
    def __init__(self, is_server: bool, pipe: Connection) -> None:
        if is_server:
            with socket.create_server(("127.0.0.1", 0)) as server:
                pipe.send(server.getsockname())
                self._socket, _ = server.accept()
        else:
            self._socket = socket.create_connection(pipe.recv())
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setblocking(False)

    def transfer(self, parts: list[bytes], size: int) -> bytes:
        """Send `parts` and receive `size` bytes."""
        unsent = [memoryview(part) for part in parts]
        payload = io.BytesIO(bytes(size))
        room = payload.getbuffer()
        while unsent or room:
            sockets = [self._socket]
            can_read, can_write, _ = select.select(
                sockets if room else [], sockets if unsent else [], []
            )
            if can_write:
                sent = self._socket.sendmsg(unsent)
                while unsent and sent >= len(unsent[0]):
                    sent -= len(unsent.pop(0))
                if unsent:
                    unsent[0] = unsent[0][sent:]
            if can_read:
                room = room[self._socket.recv_into(room) :]
        del room
        return payload.getvalue()


class ZeroMQ:
    def __init__(self, is_server: bool, pipe: Connection, *, curve: bool) -> None:
        self._socket = zmq.Context.instance().socket(zmq.DEALER)
        public, secret = zmq.curve_keypair()
        if is_server:
            if curve:
                self._socket.curve_secretkey, self._socket.curve_server = secret, True
            pipe.send((self._socket.bind_to_random_port("tcp://127.0.0.1"), public))
        else:
            port, server_key = pipe.recv()
            if curve:
                self._socket.curve_publickey, self._socket.curve_secretkey = public, secret
                self._socket.curve_serverkey = server_key
            self._socket.connect(f"tcp://127.0.0.1:{port}")

    def transfer(self, parts: list[bytes], size: int) -> bytes:
        if parts:
            self._socket.send_multipart(parts, copy=False)
        if not size:
            return b""
        self._socket.poll()
        if size < 1 << 16:
            return self._socket.recv()
        return b"".join(self._socket.recv_multipart(copy=False))


KINDS = {
    "plain sockets": Plain,
    "pyzmq": partial(ZeroMQ, curve=False),
    "pyzmq with CURVE": partial(ZeroMQ, curve=True),
}


def measure(end: Plain | ZeroMQ, is_server: bool) -> tuple[float, float, float]:
    """Microseconds for a round trip, GB/s each way, and this process's CPU seconds for a GB."""
    started = time.perf_counter()
    for _ in range(ROUND_TRIPS):
        for is_sending in (is_server, not is_server):
            end.transfer([bytes(64)] if is_sending else [], 0 if is_sending else 64)
    latency = (time.perf_counter() - started) / ROUND_TRIPS * 1e6
    size = sum(map(len, PIECE))
    started, cpu = time.perf_counter(), time.process_time()
    for _ in range(PIECES):
        end.transfer(PIECE, size)
    gigabytes = size * PIECES / 1e9
    wall, cpu = time.perf_counter() - started, time.process_time() - cpu
    return latency, gigabytes / wall, cpu / gigabytes


def run(is_server: bool, pipe: Connection) -> None:
    bytes(31 << 20)  # Like the transports, keep glibc from returning freed buffers.
    ends = {name: kind(is_server, pipe) for name, kind in KINDS.items()}
    rounds = [[measure(end, is_server) for end in ends.values()] for _ in range(ROUNDS)]
    pipe.send("done")
    pipe.recv()
    if is_server:
        print(f"{'':18}{'round trip':>12}{'each way':>12}{'CPU':>12}")
        for name, results in zip(ends, zip(*rounds, strict=True), strict=True):
            latency, speed, cpu = map(statistics.median, zip(*results, strict=True))
            print(f"{name:18}{latency:9.0f} µs{speed:7.2f} GB/s{cpu:7.2f} s/GB")


if __name__ == "__main__":
    here, there = multiprocessing.Pipe()
    peer = multiprocessing.Process(target=run, args=(False, there))
    peer.start()
    run(True, here)
    peer.join()
