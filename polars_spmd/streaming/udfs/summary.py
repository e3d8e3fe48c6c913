"""Sums up a step's UDFs: what ranks must compare, and whether they can run on all ranks."""

import inspect
import io
import itertools
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

from polars_spmd.collectives.bootstrap.launch import world
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.polars_compat import is_connection_factory
from polars_spmd.common.text import escaped
from polars_spmd.streaming.dsl.fingerprint import function_name, functions_of
from polars_spmd.streaming.dsl.references import is_polars_own
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.udfs import time_zones
from polars_spmd.streaming.udfs.dataflow import Dataflow
from polars_spmd.streaming.udfs.item_loader import item_loader_in
from polars_spmd.streaming.udfs.items import ItemHasher
from polars_spmd.streaming.udfs.libraries import contents_of_reader
from polars_spmd.streaming.udfs.origins import NEW_SET
from polars_spmd.streaming.udfs.packages import is_in_library
from polars_spmd.streaming.udfs.plain_values import MAX_DEPTH, Hasher, callables_in, is_plain
from polars_spmd.streaming.udfs.variables import (
    Variable,
    captured_variables,
    global_variable,
    own_attributes,
)

ITEMS = "the items"
ORDER = "the order of"
TIME_ZONES = "the time-zone data"

_ARROW_STREAMS = ("PyArrowCStreamReader", "RecordBatchReader")
THIS_PROCESS = os.urandom(16)
_summaries: weakref.WeakKeyDictionary[Step, list["UdfSummary"]] = weakref.WeakKeyDictionary()


def udfs_of(step: Step) -> Sequence["UdfSummary"]:
    if not step.objects and step.outline is None:
        return ()
    if step not in _summaries:
        is_source = step.kind == "PythonScan" or "PythonDataset" in step.fields.get("scan_type", ())
        functions = functions_of(step)
        if step.known and step.kind == "Resolver":  # Credential providers are not compared.
            is_source, functions = True, [*filter(is_connection_factory, functions)]
        distinct = {id(each): each for each in functions}
        made = {key: UdfSummary(each, is_source=is_source) for key, each in distinct.items()}
        _summaries[step] = [made[id(each)] for each in functions]
    return _summaries[step]


def reason_for_one_rank(step: Step) -> str | None:
    """Each rank would change a copy of its own, and see only its own changes."""
    for udf in udfs_of(step):
        if udf.is_too_large:
            return (
                f"its function {udf.name} reaches too much code and data to be checked for state; "
                "if it has none, wrap it in polars_spmd.rank_local"
            )
        if udf.calls("set_sorted"):
            return f"its function {udf.name} calls set_sorted, which an exchange can make untrue"
        if udf.state is not None:
            return (
                f"its function {udf.name} changes the variable `{udf.state}` and reads it again; "
                "if each rank may have its own, wrap the function in polars_spmd.rank_local"
            )
    return None


class UdfSummary:
    """The result of analysing one UDF or Python source, with the user's helpers that it calls."""

    def __init__(self, target: Any, *, is_source: bool) -> None:
        self.name = escaped(function_name(target))
        self._loader = item_loader_in([target])
        # The function of `from_map` runs on all ranks, as a UDF does.
        self.is_source = is_source = is_source and self._loader is None
        self.target = target
        self._flow = flow = Dataflow()
        self._callables: dict[int, Any] = {}
        self._udfs: dict[int, Variable] = {}
        # For each variable that has been searched, the `id`s of the callables in its value.
        self._searched: dict[Variable, list[int]] = {}
        self._root = Variable.in_slot(None, self.name, target)
        pending = [self._root]
        while pending:
            for variable in pending:
                self._follow(variable)
            flow.solve()
            pending = [each for each in self._compared() if each not in self._searched]
        self.is_too_large = flow.gave_up
        read = flow.read()
        names = (each.name for each in flow.changed if any(map(each.overlaps, read)))
        self.state = min(map(escaped, names), default=None)
        # Also one that it only adds to, as to a log.
        buffers = (
            each for each in self._named() if isinstance(each.value, io.StringIO | io.BytesIO)
        )
        changed = [*flow.changed, *(() if is_source else buffers)]
        self.changed = min((escaped(each.name) for each in changed), default=None)
        self._names = {name for frame in flow.frames.values() for name in frame.code.co_names}
        builtins = filter(inspect.isbuiltin, self._callables.values())
        self._names.update(each.__name__ for each in builtins)

    def calls(self, name: str) -> bool:
        return name in self._names

    @property
    def changed_variables(self) -> list[Variable]:
        return list(self._flow.changed)

    def _named(self) -> Iterator[Variable]:
        """The variables of the user's code and its objects' attributes, however it uses them."""
        found = [*self._udfs.values(), *(each.whole for each in self._flow.used)]
        for frame in self._flow.frames.values():
            names = sorted(frame.function.__globals__.keys() & frame.code.co_names)
            found += captured_variables(frame.function)
            found += (global_variable(frame.function, name) for name in names)
        for each in dict.fromkeys(found):
            if not each.is_in_library_object:
                yield each
            if not isinstance(each.value, type) and not is_in_library(type(each.value)):
                yield from map(each.attribute, list(own_attributes(each.value) or ()))

    def plain_variables(self) -> list[Variable]:
        return [each for each in dict.fromkeys(self._named()) if is_plain(each.value)]

    @property
    def reads_arrow_stream(self) -> bool:
        """Only reading such a stream shows what it holds, and it is this process's alone."""
        functions = (each for each in self._callables.values() if isinstance(each, FunctionType))
        held = itertools.chain(self._flow.used, *map(captured_variables, functions))
        return any(type(each.value).__name__ in _ARROW_STREAMS for each in held)

    def _follow(self, variable: Variable) -> None:
        """Functions in a container or a wrapper are called in ways that the dataflow cannot see."""
        callables = list(callables_in(variable.value))
        self._searched[variable] = list(map(id, callables))
        for each in callables:
            if id(each) not in self._callables:
                self._callables[id(each)] = each
                if isinstance(each, type) and each in self._flow.constructed:
                    continue
                if not is_polars_own(each) or inspect.ismethod(each):
                    name = variable.name if each is variable.value else function_name(each)
                    self._udfs[id(each)] = Variable.in_slot((id(each), "udf"), name, each)
                    self._flow.udfs[self._udfs[id(each)]] = set()

    def _attributes_in_result(self) -> list[Variable]:
        """The plain values inside the user's own objects that can change the result.

        A helper's result counts only if the UDF's own depends on it: it may just be logged.
        """
        found: dict[Variable, None] = {}
        reached = [self._root]
        while reached:
            keys = (key for each in reached for key in self._searched.get(each, ()))
            returned = self._flow.deciding(self._udfs[key] for key in keys if key in self._udfs)
            reached = [each.whole for each in returned if each.whole not in found]
            found |= dict.fromkeys(reached)
        own = (each for each in found if each.is_hidden and not each.is_in_library_object)
        return [each for each in own if is_plain(each.value)]

    def _compared(self) -> list[Variable]:
        flow = self._flow
        variables = [each.whole for each in flow.used if not each.whole.is_hidden]
        variables += self._attributes_in_result()
        kept = [each for each in variables if not any(map(each.overlaps, flow.changed))]
        if self.is_source:  # Only rank 0's rows are read, so all that goes into them counts.
            kept += [each.whole for each in flow.returned() if is_plain(each.whole.value)]
        return [each for each in dict.fromkeys(kept) if each != NEW_SET]

    def _environment(self) -> dict[str, str | None]:
        """The environment variables that it names."""
        if not self._names & {"environ", "getenv"}:
            return {}
        constants = (each for frame in self._flow.frames.values() for each in frame.code.co_consts)
        texts = (*constants, *(each.value for each in self._compared()))
        names = (each for each in texts if isinstance(each, str) and each.isidentifier())
        return {name: os.environ.get(name) for name in names}

    @property
    def hash_seed_use(self) -> str | None:
        """How its result depends on Python's hash seed, if it does."""
        if self.is_too_large:
            return None
        if "__hash__" in self._names or any(each.value is hash for each in self._flow.used):
            return "calls hash()"
        # The order of any other set is compared.
        others = (e for e in self._flow.returned_in_order() if e.is_hidden or e.is_element)
        is_set = any(isinstance(each.value, set | frozenset) for each in others)
        return "uses the order of a set" if is_set else None

    def hashes(self, zones: Iterable[str]) -> dict[str, bytes]:
        """By what each stands for. `zones` are those of the columns that it may be given."""
        hashes = self._hashes_of_function(zones)
        if self._loader is not None:
            hashes[ITEMS] = self._hash(ItemHasher(), "an item", self._loader.items)
        return hashes

    def _hashes_of_function(self, zones: Iterable[str]) -> dict[str, bytes]:
        if self.is_too_large:  # Where the analysis stopped differs between ranks.
            if self.is_source:
                raise SPMDError(
                    f"the Python source {self.name} reaches too much code and data to be compared "
                    "between ranks; if rank 0's rows are meant, wrap it in polars_spmd.rank_local"
                )
            return {}
        hasher, found = Hasher(), defaultdict[str, list[bytes]](list)
        for frame in self._flow.frames.values():
            name = escaped(frame.function.__qualname__)
            found[f"the code of {name}"].append(hasher.hash(frame.code))
        in_order = {each.whole for each in self._flow.returned_in_order() if not each.is_element}
        for each in self._compared():
            if isinstance(each.value, ModuleType) and is_in_library(each.value):
                continue
            label = f"the variable `{escaped(each.name)}`"
            found[label].append(self._hash(hasher, label, each.value))
            if each in in_order:
                found[f"{ORDER} {label}"].append(self._hash(hasher, label, list(each.value)))
        for name, text in self._environment().items():
            found[f"the environment variable {name}"].append(hasher.hash(text))
        for each in self._flow.returned() if self.is_source else ():
            label, value = f"the variable `{escaped(each.whole.name)}`", each.whole.value
            if (contents := contents_of_reader(value)) is not None:
                found[label].append(self._hash(hasher, label, contents))
            elif value is world and "rank" in self._names:
                found["the rank"].append(THIS_PROCESS)
        found["a value that it holds"].append(self._hash(hasher, "a value", self.target))
        if self._callables and not self.is_source:
            for key in sorted({*zones, *hasher.zones}):
                found[f"{TIME_ZONES} for {escaped(key)}"].append(time_zones.rules_of(key))
            if "ZoneInfo" in self._names:
                found[TIME_ZONES].append(time_zones.database_version())
            if self._names & time_zones.LOCAL_TIME:
                found[f"{TIME_ZONES} for local time"].append(time_zones.local_rules())
        return {label: hasher.hash(sorted(set(each)))[:16] for label, each in found.items()}

    def _hash(self, hasher: Hasher, label: str, value: Any) -> bytes:
        try:
            return hasher.hash(value)
        except RecursionError:
            raise SPMDError(
                f"{label} of the function {self.name} is nested more than {MAX_DEPTH} deep, so "
                "ranks cannot compare it; if it is the same on all, wrap the function in "
                "polars_spmd.rank_local"
            ) from None
