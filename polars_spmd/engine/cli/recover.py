"""Implements `polars-spmd recover`, which finishes or rolls back the commit of a killed job."""

import os

from polars_spmd.common.errors import CommandError, SPMDError
from polars_spmd.common.secrets import redacted
from polars_spmd.common.text import escaped
from polars_spmd.streaming.executor.checkpoints.folder import source_at
from polars_spmd.streaming.storage import local
from polars_spmd.streaming.storage.recovery import Recovery, RecoveryOutcome
from polars_spmd.streaming.storage.sources import list_sources


def recover(path: str) -> int:
    """Returns the exit status."""
    if (source := source_at(path)) is None:
        raise CommandError(f"{redacted(path)} is in neither a file system nor an object store")
    lines: list[str] = []

    def report(outcome: RecoveryOutcome, place: str) -> None:
        if (line := outcome.value.format(place)) not in lines:
            lines.append(line)
            print(escaped(line))

    try:
        listing, _ = list_sources(source.store, [source])
        recovery = Recovery(report=report, presumes_abort=True)
        recovery.recover(listing.targets)
        recovery.sweep(listing)
    except (OSError, SPMDError) as error:
        raise CommandError(str(error)) from None
    if not lines:
        is_missing = source.store == local.LOCAL and not os.path.lexists(source.path)
        remark = ", which does not exist" if is_missing else ""
        print(escaped(f"there is nothing to recover at {source.store.url(source.path)}{remark}"))
    return 0
