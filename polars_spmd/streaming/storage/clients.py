"""Keeps obstore's clients, which are slow to make and hold open connections."""

import functools
import hashlib
import os
import re
import socket
import threading
from collections import OrderedDict
from typing import Any
from weakref import WeakKeyDictionary

import obstore

from polars_spmd.common.caching import cached_property
from polars_spmd.common.secrets import redacted
from polars_spmd.streaming.storage.credentials import CloudOptions

_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "SERVICE_ACCOUNT")
# The names of the settings that can say where a request goes. None holds a key.
_ADDRESS = re.compile(
    r"(?i)endpoint|base_url|account_name|emulator|region|service_account(_path)?$"
)
_LOOPBACK = re.compile(r"localhost|//127\.|\[::1\]|0\.0\.0\.0|emulator")
_KEPT_CLIENTS = 16

_lock = threading.RLock()
_by_options: WeakKeyDictionary[CloudOptions, dict[str, "_Bucket"]] = WeakKeyDictionary()
# Those without a credential provider, for later queries.
_by_settings: OrderedDict[str, Any] = OrderedDict()


class _Bucket:
    """The settings that a scan's or sink's options and the environment give for one bucket."""

    def __init__(self, root: str, options: CloudOptions) -> None:
        self._root = root
        self._arguments = options.for_obstore(root)
        self._variables = {k: os.environ[k] for k in os.environ if k.upper().startswith(_VARIABLES)}

    @cached_property
    def client(self) -> Any:
        make = functools.partial(obstore.store.from_url, self._root, **self._arguments)
        if self._arguments["credential_provider"]:
            return make()
        key = repr((self._root, self._arguments, self._variables))
        _by_settings[key] = client = _by_settings.pop(key, None) or make()
        if len(_by_settings) > _KEPT_CLIENTS:
            _by_settings.popitem(last=False)
        return client

    @cached_property
    def server(self) -> bytes:
        settings = sorted((self._arguments["config"] | self._variables).items())
        address = repr([(k, redacted(v)) for k, v in settings if _ADDRESS.search(k)])
        # Loopback is another server on each host.
        host = socket.gethostname() if _LOOPBACK.search(address) else ""
        return hashlib.blake2b(ascii((address, host)).encode(), digest_size=16).digest()


def client_of(root: str, options: CloudOptions) -> Any:
    with _lock:
        return _bucket(root, options).client


def server_of(root: str, options: CloudOptions) -> bytes:
    with _lock:
        return _bucket(root, options).server


def _bucket(root: str, options: CloudOptions) -> _Bucket:
    buckets = _by_options.setdefault(options, {})
    if root not in buckets:
        buckets[root] = _Bucket(root, options)
    return buckets[root]
