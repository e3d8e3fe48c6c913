"""What a job writes down about itself and about each of its queries."""

import hashlib
from contextlib import suppress
from typing import TypeVar

import msgspec

from polars_spmd.streaming.executor.checkpoints.folder import CheckpointFolder

R = TypeVar("R", bound=msgspec.Struct)

# A file's size, and then whatever else changes with its bytes. A table's has no size.
InputVersion = tuple[int | None, str]


class JobRecord(msgspec.Struct):
    """Tells a later job whether this is an earlier run of it."""

    # The script's name, for people; and a hash of its command line, which may hold a secret.
    script: str
    command: str
    # For `run --retries` and Slurm: their ID for the job, and how often they have restarted it.
    restarts: dict[str, int]
    # Whether it was to reuse nothing, and so outdates the runs before it.
    is_fresh: bool
    # How many engines with checkpoints its program had made before.
    engine: int = 0


class QueryRecord(msgspec.Struct):
    """Written when a query begins, and again before and after its commit."""

    # These are hashes: of the releases of this package and of Polars, and of the packages.
    release: str
    packages: str
    # Of its UDFs with all that they reach, and the settings; empty if that cannot be told.
    functions: str
    # Of the UDFs' code alone.
    code: str
    # Of the rows of in-memory frames, in their order and in any. In `provenance`, a result of
    # `execute` counts by its query, since float sums differ with the number of ranks.
    ordered_rows: str
    rows: str
    provenance: str
    # Of the plan without its sinks.
    body: str
    # Of the steps that do real work, by which a query is recognised after an edit; and their keys.
    steps: list[str]
    keys: list[str]
    inputs: dict[str, InputVersion]
    # For an irreversible write: checksums of its input files, if those are small.
    contents: dict[str, int] = {}
    # The key of each root's saved rows; `None` for a sink. Empty if those could not be reused.
    results: list[str | None] = []
    # For a result that stays on the ranks: the format of each file that its rows come from.
    origin: dict[str, str] = {}
    # A hash of its sinks' targets, and how many of the job's queries have written those before.
    write: tuple[str, int] | None = None
    token: str = ""
    # The URLs of its sinks' files and folders, and of the tables that it has found.
    targets: list[str] = []
    # Whether running it again would add its rows or its change a second time.
    is_irreversible: bool = False
    # Whether its sinks are all tables, whose every row it replaces.
    replaces_tables: bool = False
    # The URL and server of each token file.
    token_files: list[tuple[str, str]] = []
    # From just before the commit: the files and tables that it writes, and later their versions.
    outputs: dict[str, InputVersion] | None = None
    has_replaced: bool = False
    # For each sink's callback: the path, rows and bytes of each file.
    reports: list[list[tuple[str, int, int]]] = []


def write_record(
    folder: CheckpointFolder, path: str, record: msgspec.Struct, *, durable: bool = False
) -> None:
    """As a line of JSON, and a line with its checksum."""
    text = msgspec.json.encode(record)
    folder.write(path, b"%b\n%b\n" % (text, _checksum(text)), durable=durable)


def read_record(folder: CheckpointFolder, path: str, kind: type[R]) -> R | None:
    """`None` for one that is missing, damaged or of another format."""
    with suppress(FileNotFoundError, ValueError, msgspec.DecodeError):
        text, checksum = folder.read(path).splitlines()
        if checksum == _checksum(text):
            return msgspec.json.decode(text, type=kind)
    return None


def _checksum(text: bytes) -> bytes:
    return hashlib.sha256(text).hexdigest().encode()
