"""On a worker: takes on the driver's state, and loads a query's functions."""

import gc
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat, polars_tables
from polars_spmd.common.errors import QueryCancelledError, SPMDError, UnportableError
from polars_spmd.engine.remote import rebuilding
from polars_spmd.engine.remote.backend import Backend
from polars_spmd.engine.remote.driver_channel import DriverChannel
from polars_spmd.engine.remote.messages import QuerySpec
from polars_spmd.engine.remote.mirrors import Mirrors, UserModules
from polars_spmd.streaming.dsl.portable import Role
from polars_spmd.streaming.udfs import once_per_rank
from polars_spmd.streaming.udfs.item_loader import item_loader_in
from polars_spmd.streaming.udfs.plain_values import Hasher
from polars_spmd.streaming.udfs.summary import UdfSummary


class Unpacker:
    """Queries may arrive in any order. The state of the one that was packed last counts."""

    def __init__(self, backend: type[Backend], channels: Callable[[], list[DriverChannel]]) -> None:
        """`channels` gives those of the queries for which this thread may be working."""
        self._backend, self._channels = backend, channels
        self._mirrors = Mirrors(self._ask)
        self._lock = threading.Lock()
        self._latest = -1

    def functions(self, spec: QuerySpec, channel: DriverChannel) -> dict[bytes, Any]:
        """What the plans' keys stand for, but for tables."""
        self._adopt_environment(spec)
        with self._lock:
            is_stale, self._latest = spec.number < self._latest, max(spec.number, self._latest)
            if not is_stale:
                if spec.process_state is not None:
                    spec.process_state()
                if once_per_rank.keep_only(spec.factories):
                    gc.collect()  # A model should be gone before the next is loaded.
            fetch = partial(channel.call, "global")
            self.loading(partial(self._mirrors.update, spec.modules, fetch, is_stale=is_stale))
        objects = self.loading(partial(_load_functions, spec.functions))
        objects |= {key: _announced(objects[key], channel) for key in spec.sources}
        for key, role in spec.callbacks.items():
            if role == "server":
                objects[key].ask_through(partial(channel.call, key))
            elif role == "version":
                polars_tables.follow(objects[key], partial(_first_version, channel, key))
            else:
                objects[key] = _on_driver(channel, key, role)
        return dict(objects)

    def _ask(self, module: str, name: str) -> UserModules:
        for channel in self._channels():
            with suppress(QueryCancelledError):  # That query has ended.
                answer: UserModules | str = channel.call("attribute", (module, name))
                if isinstance(answer, str):
                    raise UnportableError(answer)
                return answer
        raise UnportableError(f"`{name}` of {module} can be had only while a query runs")

    def loading(self, load: Callable[[], Any]) -> Any:
        try:
            return load()
        except ImportError as error:
            error.add_note(
                f"A function in the query needs this module on the {self._backend.noun}. "
                f"{self._backend.import_remedy}"
            )
            raise
        except SPMDError:
            raise
        except Exception as error:
            raise UnportableError(
                f"the {self._backend.noun} cannot unpickle a function, or something that it uses "
                f"({error!r}); create that inside the function, or under polars_spmd.once_per_rank"
            ) from error

    def _adopt_environment(self, spec: QuerySpec) -> None:
        """Relative paths, imports and `pl.Config` then mean what they do on the driver."""
        sys.path += [each for each in spec.import_path if each not in sys.path]
        environment, own = spec.environment, self._backend.own_variables()
        if environment and not environment.adopt(own) and spec.relative_paths:
            raise SPMDError(
                f"the path {spec.relative_paths[0]!r} is relative to the driver's working "
                f"directory {environment.directory}, which this rank's host lacks; give an "
                "absolute path"
            )


def _load_functions(pickled: bytes) -> dict[bytes, Any]:
    return dict(rebuilding.load(pickled)) if pickled else {}


def watch_variables(udfs: Mapping[bytes, Any]) -> Callable[[], None]:
    """Gives a check that the UDFs' plain variables are as they are now.

    The driver keeps a UDF whose code shows that it changes one. This finds the changes that
    libraries make, such as `np.add.at`.
    """
    summaries = [UdfSummary(each, is_source=False) for each in udfs.values()]
    watched = [(udf.name, each) for udf in summaries for each in udf.plain_variables()]

    def hashes() -> list[bytes]:
        hasher = Hasher()
        with suppress(RecursionError, pl.exceptions.PolarsError):  # Comparing the ranks reports it.
            return [hasher.hash(variable.value) for _, variable in watched]
        return []

    before = hashes()

    def check() -> None:
        for (udf, variable), old, new in zip(watched, before, hashes(), strict=False):
            if old != new:
                raise UnportableError(
                    f"the function {udf} has changed the variable `{variable.name}`, and the "
                    "driver would not see that. Return the values instead; or, if each rank may "
                    "have its own, wrap the function in polars_spmd.rank_local"
                )

    return check


def _announced(source: Callable[..., Any], channel: DriverChannel) -> Callable[..., Any]:
    if (loader := item_loader_in([source])) is None:
        return _AnnouncedSource(source, channel)
    loader.announce = partial(channel.call, "items")  # A wrapper would hide it from `translate`.
    return source


class _AnnouncedSource:
    """Tells the driver before it reads: it may drain a queue, which a rerun would find empty."""

    def __init__(self, source: Callable[..., Any], channel: DriverChannel) -> None:
        self._source = source
        self._channel = channel

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self._channel.call("source")
        return self._source(*arguments, **options)


def _first_version(channel: DriverChannel, key: bytes, loaded: str) -> Any:
    with suppress(QueryCancelledError):  # A function may keep a frame for a later `run`.
        return channel.call(key, loaded)
    return loaded


def _on_driver(channel: DriverChannel, key: bytes, role: Role) -> Callable[[Any], Any]:
    if role == "batches":
        return lambda batch: channel.call(key, polars_compat.wrap_df(batch))
    return partial(channel.call, key)
