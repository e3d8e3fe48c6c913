"""Keeps Ctrl-C from Polars while queries run, so that only Python gets it.

Polars' own handler stops its threads with a Rust panic. Its sinks print that panic, and it ends all
queries of the process. An interrupted query stops through its data instead, like a cancelled one.
"""

import ctypes
import os
import signal
import threading

if os.name == "posix":
    _sigaction = ctypes.CDLL(None).sigaction
    _get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
        ("PyOS_getsig", ctypes.pythonapi)
    )
    _set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
        ("PyOS_setsig", ctypes.pythonapi)
    )
    # It does what Python's own handler does, and unlike that can be installed from any thread.
    _TELL_PYTHON = ctypes.cast(ctypes.pythonapi.PyErr_SetInterruptEx, ctypes.c_void_p).value

_lock = threading.Lock()
_queries = 0
# A `struct sigaction`, with room to spare.
_polars_handler = ctypes.create_string_buffer(512)
_is_replaced = False


def begin_query() -> None:
    global _queries, _is_replaced
    with _lock:
        _queries += 1
        if _queries == 1 and os.name == "posix" and callable(signal.getsignal(signal.SIGINT)):
            _is_replaced = _sigaction(signal.SIGINT, None, _polars_handler) == 0
            if _is_replaced:
                _set_handler(signal.SIGINT, _TELL_PYTHON)


def end_query() -> None:
    global _queries
    with _lock:
        _queries -= 1
        if _queries == 0:
            _restore()


def _restore() -> None:
    global _is_replaced
    # Unless the program has installed a handler meanwhile.
    if _is_replaced and _get_handler(signal.SIGINT) == _TELL_PYTHON:
        _sigaction(signal.SIGINT, _polars_handler, None)
    _is_replaced = False


def _reset_in_child() -> None:
    global _lock, _queries
    _lock, _queries = threading.Lock(), 0
    _restore()


os.register_at_fork(after_in_child=_reset_in_child)
