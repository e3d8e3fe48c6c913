"""The few calls that a write makes of an Iceberg catalog. A driver makes them for its workers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from polars_spmd.common.secrets import redacted
from polars_spmd.streaming.lakehouse.target import CommitInDoubt

Ask = Callable[[tuple[Any, ...]], Any]


class LoadedTable(NamedTuple):
    """A PyIceberg table without its catalog, which may hold a connection."""

    name: tuple[str, ...]
    metadata: Any
    location: str
    io: Any
    config: dict[str, str]
    is_staged: bool

    @staticmethod
    def of(table: Any) -> "LoadedTable":
        from pyiceberg.table import StagedTable

        parts = table.name(), table.metadata, table.metadata_location, table.io, dict(table.config)
        return LoadedTable(*parts, isinstance(table, StagedTable))

    def bound_to(self, catalog: Any) -> Any:
        from pyiceberg.table import StagedTable, Table

        kind = StagedTable if self.is_staged else Table
        return kind(self.name, self.metadata, self.location, self.io, catalog, self.config)


class _CommitFailure(NamedTuple):
    is_rejection: bool
    text: str


class CatalogServer:
    """Runs the calls where the user's catalog is."""

    def __init__(self, catalog: Any, name: Any) -> None:
        self._catalog, self._name = catalog, name

    def __call__(self, request: tuple[Any, ...]) -> Any:
        method, *arguments = request
        return getattr(self, method)(*arguments)

    def load(self) -> LoadedTable | None:
        from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError

        try:
            return LoadedTable.of(self._catalog.load_table(self._name))
        except (NoSuchNamespaceError, NoSuchTableError):
            return None

    def stage(self, schema: Any, creates_namespace: bool) -> LoadedTable:
        namespace = self._catalog.namespace_from(self._name)
        for length in range(1, len(namespace) + 1) if creates_namespace else ():
            self._catalog.create_namespace_if_not_exists(namespace[:length])
        return LoadedTable.of(self._catalog.create_table_transaction(self._name, schema)._table)

    def io(self, location: str) -> Any:
        table = self.load()
        return table.io if table else self._catalog._load_file_io(location=location)

    def commit(self, table: LoadedTable, requirements: Any, updates: Any) -> Any:
        from pyiceberg import exceptions

        rejections = exceptions.CommitFailedException, exceptions.TableAlreadyExistsError
        try:
            return self._catalog.commit_table(table.bound_to(self._catalog), requirements, updates)
        except Exception as error:  # As a value, since on a driver an error would end the query.
            return _CommitFailure(isinstance(error, rejections), redacted(repr(error)))


class CatalogClient:
    """Stands in for the catalog of a table that PyIceberg commits to."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def load(self) -> Any:
        found: LoadedTable | None = self._ask(("load",))
        return found and found.bound_to(self)

    def stage(self, schema: Any, *, creates_namespace: bool) -> Any:
        return self._ask(("stage", schema, creates_namespace)).bound_to(self)

    def io(self, location: str) -> Any:
        return self._ask(("io", location))

    def commit_table(self, table: Any, requirements: Any, updates: Any) -> Any:
        """PyIceberg removes a rejected commit's manifests, so a rejection has to be certain."""
        from pyiceberg.exceptions import CommitFailedException
        from pyiceberg.table import update

        loaded, base = LoadedTable.of(table), table.metadata
        if not loaded.is_staged:  # The files were written for these.
            requirements += (
                update.AssertCurrentSchemaId(**{"current-schema-id": base.current_schema_id}),
                update.AssertDefaultSpecId(**{"default-spec-id": base.default_spec_id}),
            )
        try:
            reply = self._ask(("commit", loaded, requirements, updates))
            if not isinstance(reply, _CommitFailure):
                return reply
            # A client may have sent it twice, and heard only the second answer.
            current = self.load() if reply.is_rejection else None
        except Exception as error:
            raise CommitInDoubt from error
        ours = [each.snapshot for each in updates if isinstance(each, update.AddSnapshotUpdate)]
        if not reply.is_rejection or (current and current.snapshot_by_id(ours[0].snapshot_id)):
            raise CommitInDoubt from OSError(reply.text)
        raise CommitFailedException(reply.text)

    def supports_server_side_planning(self) -> bool:
        return False

    @staticmethod
    def _delete_old_metadata(*arguments: Any) -> None:
        from pyiceberg.catalog import Catalog

        Catalog._delete_old_metadata(*arguments)
