"""A PostgreSQL server on the loopback interface, with its files in a temporary folder."""

import os
import pwd
import secrets
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def running_server(programs):
    """Gives its URI. `programs` is the folder of `initdb` and `postgres`."""
    password = secrets.token_hex(8)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(password)
        options = {"cwd": folder, "env": {"LC_ALL": "C"}}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            user = pwd.getpwnam("nobody")
            options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            for path in (folder, Path(folder, "password")):
                os.chown(path, user.pw_uid, user.pw_gid)
        create = "-D data -U tester -E UTF8 --pwfile password --auth scram-sha-256 --no-sync"
        subprocess.run([Path(programs, "initdb"), *create.split()], check=True, **options)
        port = _free_port()
        serve = f"-D data -h 127.0.0.1 -p {port} -F -c unix_socket_directories="
        command = [
            Path(programs, "postgres"),
            *serve.split(),
            "-c",
            "log_min_error_statement=panic",
        ]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as server:
            try:
                _wait_until_ready(server)
                yield f"postgresql://tester:{password}@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(signal.SIGINT)  # It does not wait for its clients.
                server.communicate()


def _free_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        return bound.getsockname()[1]


def _wait_until_ready(server):
    log = ""
    for line in server.stderr:
        if "ready to accept connections" in line:
            return
        log += line
    raise AssertionError(f"PostgreSQL did not start:\n{log}")
