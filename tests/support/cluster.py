"""Hosts made of namespaces, on a bridge that leads nowhere else.

The namespaces have no names, and nothing is added to this machine's own network, so they vanish
with their last process.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engine.cli.support import write_program

HOSTS = ("alpha", "beta", "gamma")
_NETWORK = "10.213.0"
_KINDS = ("--net", "--uts", "--ipc", "--mount")
_PYTHON = os.path.realpath(sys.executable)


def why_not_possible():
    try:
        probe = ["unshare", *_KINDS, "sh", "-ec", "ip link add type bridge; ip link add type veth"]
        subprocess.run(["nsenter", "--version"], capture_output=True, check=True)
        subprocess.run(probe, capture_output=True, text=True, check=True)
    except FileNotFoundError as error:
        return f"{error.filename} is not installed"
    except subprocess.CalledProcessError as error:
        return f"namespaces cannot be made: {error.stderr.strip()}"
    return None


@contextlib.contextmanager
def started_cluster(folder):
    """Skips the test where there can be none."""
    if reason := why_not_possible():
        pytest.skip(reason)
    cluster = Cluster(folder)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.close()


class Cluster:
    def __init__(self, folder):
        self._folder = folder
        self._holders = {}

    def start(self):
        addresses = {host: f"{_NETWORK}.{at + 1}" for at, host in enumerate(HOSTS)}
        names = self._folder / "hosts"
        entries = {"localhost": "127.0.0.1", **addresses}
        names.write_text("".join(f"{address} {host}\n" for host, address in entries.items()))
        self._hold("switch")
        self._shell("switch", "ip link add bridge0 up type bridge")
        for host, address in addresses.items():
            pid = self._hold(host)
            self._shell(
                "switch",
                f"ip link add {host} up master bridge0 type veth peer name eth0 netns {pid}",
            )
            self._shell(
                host,
                f"""
                hostname {host}
                mount --bind {shlex.quote(str(names))} /etc/hosts
                mount -t tmpfs tmpfs /dev/shm
                ip link set lo up
                ip address add {address}/24 dev eth0
                ip link set eth0 up
                """,
            )
        self._write_ssh()

    def on(self, host):
        """The words to put before a command."""
        path = f"PATH={self._folder}/bin:/usr/bin:/bin"
        return [*self._enter(host), "env", f"--chdir={os.getcwd()}", path]

    def unplug(self, host):
        """Packets are dropped at the bridge, so neither end is told."""
        return [*self._enter("switch"), "ip", "link", "set", host, "nomaster"]

    def bytes_sent_by(self, host):
        devices = Path(f"/proc/{self._holders[host].pid}/net/dev").read_text()
        return int(devices.partition("eth0:")[2].split()[8])

    def ranks(self):
        """Not the launcher's helpers: one that is cut off stays until TCP gives up."""
        return [pid for pid in self.processes() if _link(f"/proc/{pid}/exe") == _PYTHON]

    def processes(self):
        """All that run on the hosts."""
        holders = {holder.pid for holder in self._holders.values()}
        networks = {_network_of(pid) for pid in holders} - {None}
        everyone = {int(name) for name in os.listdir("/proc") if name.isdecimal()}
        return [pid for pid in everyone - holders if _network_of(pid) in networks]

    def close(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for holder in self._holders.values():
            holder.communicate()

    def _hold(self, name):
        """Keeps new namespaces alive until its input closes, as it does if pytest is killed."""
        command = ["unshare", *_KINDS, "sh", "-c", "echo ready; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert holder.stdout.readline() == b"ready\n"
        self._holders[name] = holder
        return holder.pid

    def _enter(self, name):
        return ["nsenter", f"--target={self._holders[name].pid}", *_KINDS]

    def _shell(self, name, script):
        subprocess.run([*self._enter(name), "sh", "-ec", script], check=True)

    def _write_ssh(self):
        """Like the real one, it starts in another folder and with hardly any variables."""
        cases = "".join(f"{host}) enter='{' '.join(self._enter(host))}';; " for host in HOSTS)
        write_program(
            self._folder / "bin" / "ssh",
            f"""
            while case $1 in -*) true;; *) false;; esac; do shift; done
            case $1 in {cases} *) echo "ssh: unknown host $1" >&2; exit 255;; esac
            shift
            exec $enter env -i HOME=/ PATH=/usr/bin:/bin setsid --fork --wait sh -c "$*"
            """,
        )


def _network_of(pid):
    return _link(f"/proc/{pid}/ns/net")


def _link(path):
    with contextlib.suppress(OSError):
        return os.readlink(path)
