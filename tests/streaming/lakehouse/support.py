"""A Delta or an Iceberg table behind one interface, with three other programs that read it."""

import functools
import json
import struct
import uuid
import zlib
from importlib import resources
from pathlib import Path

import deltalake
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyroaring
from polars.testing import assert_frame_equal
from pyiceberg import manifest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import snapshots, update
from pyiceberg.table.refs import SnapshotRefType

from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.streaming.storage.paths import local_path
from tests.support.ranks import cut


def numbered(start, stop, value=0):
    ids = pl.int_range(start, stop, eager=True)
    return pl.DataFrame({"id": ids, "part": ids % 3}).with_columns(value=pl.lit(value, pl.Int64))


def spread(engine, rows):
    """Over all ranks, of which rank 1 has none if there are three or more."""
    heights = [rows.height // 3, *[0] * (engine.size - 2)][: engine.size - 1]
    return engine.partitioned(cut(rows, *heights)[engine.rank])


def upserted(table, rows, on="id", deleted=None):
    """What an upsert should give, by plain Polars."""
    kept = table.join(rows, on=on, how="anti")
    new = rows if deleted is None else rows.filter(~deleted.fill_null(False))
    return pl.concat([kept, new.select(table.columns)])


def same_rows(found, expected):
    assert_frame_equal(found, expected, check_row_order=False, check_exact=True)


@functools.cache
def _duckdb():
    import duckdb

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name in ("avro", "delta", "iceberg"):
        (path,) = Path(str(resources.files(f"duckdb_extension_{name}"))).rglob("*.duckdb_extension")
        connection.load_extension(str(path))
    connection.execute("SET GLOBAL TimeZone = 'UTC'")
    return connection


class _Table:
    def rows(self):
        return self.scan().collect()

    def stored_files(self):
        return {
            str(path) for path in self.folder.rglob("*.parquet") if "_delta_log" not in path.parts
        }

    def check(self, expected):
        """Polars, the format's library and DuckDB all read these rows."""
        same_rows(self.rows(), expected)
        for found in (self.by_library(), self.by_duckdb()):
            same_rows(pl.DataFrame(found).cast(expected.schema), expected)


class Delta(_Table):
    def __init__(self, folder, bucket=None):
        self.folder = Path(folder, "table")
        self.uri = f"{bucket.url}/table" if bucket else str(self.folder)
        self.options = bucket and bucket.access["storage_options"] | {"allow_http": "true"}

    def create(self, rows, partition_by=None, properties=None):
        arguments = {"partition_by": partition_by, "configuration": properties}
        deltalake.write_deltalake(self.uri, rows, storage_options=self.options, **arguments)
        return self

    def load(self):
        return deltalake.DeltaTable(self.uri, storage_options=self.options)

    def scan(self, at=None):
        return pl.scan_delta(self.uri, version=at, storage_options=self.options)

    def version(self):
        return self.load().version()

    def commits(self):
        return self.version() + 1

    def files(self):
        return set(self.load().file_uris())

    def add(self, rows):
        """As another program."""
        deltalake.write_deltalake(self.uri, rows, mode="append", storage_options=self.options)

    def append(self, engine, lf, **options):
        engine.sink_delta(lf, self.uri, mode="append", storage_options=self.options, **options)

    def overwrite(self, engine, lf, where=None, **options):
        options |= {"predicate": where, "storage_options": self.options}
        engine.sink_delta(lf, self.uri, mode="overwrite", **options)

    def upsert(self, engine, lf, on="id", **options):
        engine.upsert(lf, self.uri, on=on, storage_options=self.options, **options)

    def by_library(self, where=None):
        if self.options:  # A query keeps the GIL, which the server in this process needs.
            return self.load().to_pyarrow_table()
        query = deltalake.QueryBuilder().register("t", self.load())
        return query.execute(f"SELECT * FROM t WHERE {where or 'true'}").read_all()

    def by_duckdb(self, where="true"):
        if self.options:  # It would need one more extension.
            return self.by_library(where)
        query = f"SELECT * FROM delta_scan(?) WHERE {where}"
        return _duckdb().cursor().execute(query, [self.uri]).to_arrow_table()

    def delete_positions(self, positions):
        """Gives each file a deletion vector, which deltalake cannot write."""
        log, version = self.folder / "_delta_log", self.version()
        lines = (line for file in log.glob("*.json") for line in file.read_text().splitlines())
        adds = [each["add"] for each in map(json.loads, lines) if "add" in each]
        bitmap = struct.pack("<IQI", 1681511377, 1, 0) + pyroaring.BitMap(positions).serialize()
        path = self.folder / f"deletion_vector_{uuid.uuid4()}.bin"
        size, checksum = struct.pack(">I", len(bitmap)), struct.pack(">I", zlib.crc32(bitmap))
        path.write_bytes(b"\x01" + size + bitmap + checksum)
        vector = {"storageType": "p", "pathOrInlineDv": path.as_uri(), "offset": 1}
        vector |= {"sizeInBytes": len(bitmap), "cardinality": len(positions)}
        features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
        actions = [{"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}]
        for add in adds:
            actions.append({"remove": {"path": add["path"], "dataChange": True}})
            actions.append({"add": add | {"deletionVector": vector}})
        (log / f"{version + 1:020}.json").write_text("\n".join(map(json.dumps, actions)))


class Iceberg(_Table):
    NAME = "space.table"

    def __init__(self, folder, bucket=None):
        self.folder = Path(folder, "space", "table")
        self.where = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}"}
        self.options = None
        if bucket:
            given = self.options = bucket.access["storage_options"]
            self.where |= {
                "warehouse": bucket.url,
                "s3.endpoint": given["aws_endpoint_url"],
                "s3.access-key-id": given["aws_access_key_id"],
                "s3.secret-access-key": given["aws_secret_access_key"],
                "s3.region": given["aws_region"],
            }
        self.catalog = SqlCatalog("catalog", **self.where)

    def create(self, rows, partition_by=None, properties=None):
        self.catalog.create_namespace_if_not_exists("space")
        schema = rows if isinstance(rows, pa.Schema) else rows.to_arrow().schema
        table = self.catalog.create_table(self.NAME, schema, properties=properties or {})
        if partition_by:
            with table.update_spec() as spec:
                spec.add_identity(partition_by)
        if not isinstance(rows, pa.Schema) and rows.height:
            self.add(rows)
        return self

    def load(self):
        return self.catalog.load_table(self.NAME)

    def scan(self, at=None):
        return pl.scan_iceberg(self.load(), snapshot_id=at, storage_options=self.options)

    def version(self):
        return self.load().metadata.current_snapshot_id

    def commits(self):
        return len(self.load().snapshots())

    def files(self):
        paths = (task.file.file_path for task in self.load().scan().plan_files())
        return {local_path(path) or path for path in paths}

    def add(self, rows):
        self.load().append(rows.to_arrow())

    def append(self, engine, lf, **options):
        return lf.sink_iceberg(self.load(), mode="append", engine=engine, **options)

    def overwrite(self, engine, lf, where=None, **options):
        options |= {} if where is None else {"overwrite_filter": where}
        return lf.sink_iceberg(self.load(), mode="overwrite", engine=engine, **options)

    def upsert(self, engine, lf, on="id", **options):
        engine.upsert(lf, self.load(), on=on, **options)

    def by_library(self, where="true"):
        return self.load().scan(where).to_arrow()

    def by_duckdb(self, where="true"):
        if self.options:
            return self.by_library(where)
        query, location = (
            f"SELECT * FROM iceberg_scan(?) WHERE {where}",
            self.load().metadata_location,
        )
        return _duckdb().cursor().execute(query, [location]).to_arrow_table()

    def delete_positions(self, positions, *, in_one_file=False):
        """Gives each data file position deletes, which PyIceberg cannot write."""
        table = self.load()
        current, files = table.current_snapshot(), [t.file for t in table.scan().plan_files()]
        snapshot_id, sequence = table.metadata.new_snapshot_id(), current.sequence_number + 1

        def output(name):
            return table.io.new_output(f"{table.location()}/metadata/{uuid.uuid4()}.{name}")

        writer = _DeleteManifest(table.spec(), table.schema(), output("avro"), snapshot_id, "null")
        with writer:
            for some in [files] if in_one_file else [[file] for file in files]:
                file = _delete_file(output("parquet").location, some, positions)
                entry = {"status": manifest.ManifestEntryStatus.ADDED, "data_file": file}
                writer.add(manifest.ManifestEntry.from_args(snapshot_id=snapshot_id, **entry))
        listing = output("avro")
        ids = snapshot_id, current.snapshot_id, sequence
        with manifest.write_manifest_list(2, listing, *ids, "null") as manifests:
            manifests.add_manifests([writer.to_manifest_file(), *current.manifests(table.io)])
        changes = {"snapshot_id": snapshot_id, "parent_snapshot_id": current.snapshot_id}
        changes |= {"sequence_number": sequence, "manifest_list": listing.location}
        summary = snapshots.Summary(
            snapshots.Operation.DELETE, **current.summary.additional_properties
        )
        snapshot = current.model_copy(update={**changes, "summary": summary})
        branch = {"ref_name": "main", "type": SnapshotRefType.BRANCH, "snapshot_id": snapshot_id}
        updates = update.AddSnapshotUpdate(snapshot=snapshot), update.SetSnapshotRefUpdate(**branch)
        self.catalog.commit_table(table, (), updates)


class _DeleteManifest(manifest.ManifestWriterV2):
    def content(self):
        return manifest.ManifestContent.DELETES

    @property
    def _meta(self):
        return super()._meta | {"content": "deletes"}


def _delete_file(location, data_files, positions):
    path_id, position_id = 2147483546, 2147483545
    paths = sorted(each.file_path for each in data_files)
    fields = [("file_path", pa.string(), path_id), ("pos", pa.int64(), position_id)]
    schema = pa.schema(pa.field(n, t, False, {"PARQUET:field_id": str(i)}) for n, t, i in fields)
    columns = [[path for path in paths for _ in positions], [*positions] * len(paths)]
    pq.write_table(pa.table(columns, schema=schema), local_path(location))
    return manifest.DataFile.from_args(
        content=manifest.DataFileContent.POSITION_DELETES,
        file_path=location,
        file_format=manifest.FileFormat.PARQUET,
        partition=data_files[0].partition,
        record_count=len(columns[0]),
        file_size_in_bytes=Path(local_path(location)).stat().st_size,
        lower_bounds={path_id: paths[0].encode()},
        upper_bounds={path_id: paths[-1].encode()},
    )


FORMATS = {"delta": Delta, "iceberg": Iceberg}


def takes_predicates(table):
    """Polars 1's `sink_iceberg` has no filter."""
    return isinstance(table, Delta) or not IS_POLARS_1


def by_name(table):
    """A scan that loads the table when it is first used."""
    if isinstance(table, Delta):
        return table.scan()
    return pl.scan_iceberg(table.NAME, catalog=table.catalog)
