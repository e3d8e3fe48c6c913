"""Starts an MPI launcher so that its job listens on no network. For Linux, and one host.

MPICH's launcher and Open MPI's both bind the wildcard address, and have no option to change that:
`-iface` and `if_include` only choose which address is announced. So a helper traces the launcher
while it starts, and puts the loopback address into those `bind` calls. Unlike a network namespace
or a seccomp filter, that needs no privilege and is not inherited by the ranks.

It is run by its path and imports only the standard library, so that it starts quickly.
"""

import ctypes
import os
import signal
import struct
import sys
import time

# The number of the system call.
_BIND = {"x86_64": 49, "aarch64": 200, "ppc64le": 327}
# For AF_INET and AF_INET6: where the address lies in a `sockaddr`, and the loopback address.
_ADDRESSES = {2: (4, bytes([127, 0, 0, 1])), 10: (8, bytes(15) + b"\1")}
# The ranks' transports listen too, though shared memory carries their messages.
_LIBFABRIC = {"FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}
_SETTINGS = {
    "MPICH": {**_LIBFABRIC, "UCX_NET_DEVICES": "lo"},
    "Open MPI": {**_LIBFABRIC, "UCX_TLS": "^tcp", "OMPI_MCA_btl": "^tcp"},
}
# Tells `collectives/bootstrap/rank_process.py` which of them to take away again.
_ONLY_FOR_MPI = "_POLARS_SPMD_ONLY_FOR_MPI"
# Seconds to trace after a `bind`, if the launcher starts its ranks from threads that are not seen.
_LINGER = 5.0

_LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_PTRACER = 0x59616D61
_DETACH, _SYSCALL, _SEIZE, _INTERRUPT, _GET_SYSCALL_INFO = 17, 24, 0x4206, 0x4207, 0x420E
_TRACESYSGOOD_FORK_VFORK = 0b111
_SYSCALL_STOP = signal.SIGTRAP | 0x80
_ENTRY = 1
# Of `ptrace_syscall_info`: the kind of stop, the call's number, and its second argument.
_SYSCALL_INFO = struct.Struct("=B23xQ8xQ")


def command(dialect: str) -> list[str]:
    """What goes before the launcher, which then takes over that process."""
    is_possible = sys.platform == "linux" and os.uname().machine in _BIND
    return [sys.executable, "-I", "-S", __file__, dialect] if is_possible else []


def _main() -> None:
    dialect, *launcher = sys.argv[1:]
    _start_helper()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
        signal.signal(number, signal.SIG_DFL)
    added = {name: value for name, value in _SETTINGS[dialect].items() if name not in os.environ}
    os.execve(launcher[0], launcher, {**os.environ, **added, _ONLY_FOR_MPI: " ".join(added)})


def _start_helper() -> None:
    """Returns once it traces this process, or has said why it cannot."""
    pid = os.getpid()
    # Where Yama is on, lets this process's descendants trace it.
    _LIBC.prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)
    attached, attaching = os.pipe()
    if os.fork() == 0:
        try:
            os.setsid()  # Out of reach of Ctrl-C and Ctrl-Z.
            _ptrace(_SEIZE, pid, 0, _TRACESYSGOOD_FORK_VFORK)
            _ptrace(_INTERRUPT, pid)
            os.close(attaching)
            _trace(pid)
        except (ProcessLookupError, ChildProcessError):
            pass
        except OSError as error:
            text = f"polars-spmd: mpiexec listens on every interface, as ptrace failed: {error}\n"
            os.write(2, text.encode())
        finally:
            os._exit(0)  # Which lets go of the launcher.
    os.close(attaching)
    os.read(attached, 1)
    _LIBC.prctl(_PR_SET_PTRACER, ctypes.c_ulong(0), 0, 0, 0)


def _trace(launcher: int) -> None:
    """Until the launcher, having bound its sockets, starts a process."""
    bind, info = _BIND[os.uname().machine], ctypes.create_string_buffer(_SYSCALL_INFO.size)
    bound_at = None
    while True:
        pid, status = os.wait()
        number, is_event, pass_on = os.WSTOPSIG(status), status >> 16, 0
        if not os.WIFSTOPPED(status):
            return
        if pid != launcher:
            _ptrace(_DETACH, pid)
            if bound_at is not None:
                return
            continue
        if number == _SYSCALL_STOP:
            _ptrace(_GET_SYSCALL_INFO, pid, len(info), ctypes.addressof(info))
            kind, call, address = _SYSCALL_INFO.unpack(info)
            if (kind, call) == (_ENTRY, bind) and _replace_wildcard(pid, address):
                bound_at = time.monotonic()
            elif bound_at is not None and time.monotonic() > bound_at + _LINGER:
                return
        elif not is_event:
            pass_on = number
        _ptrace(_SYSCALL, pid, 0, pass_on)


def _replace_wildcard(pid: int, sockaddr: int) -> bool:
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        family = int.from_bytes(os.pread(memory.fileno(), 2, sockaddr), sys.byteorder)
        if family not in _ADDRESSES:
            return False
        offset, loopback = _ADDRESSES[family]
        if any(os.pread(memory.fileno(), len(loopback), sockaddr + offset)):
            return False
        os.pwrite(memory.fileno(), loopback, sockaddr + offset)
        return True


def _ptrace(request: int, pid: int, address: int = 0, data: int = 0) -> None:
    if _LIBC.ptrace(request, pid, ctypes.c_void_p(address), ctypes.c_void_p(data)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    _main()
