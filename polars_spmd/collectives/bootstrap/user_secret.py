"""The secret of a user's ranks on several nodes, where the launcher has no private way for one."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from polars_spmd.common.errors import SPMDError

_VARIABLE, _FILE = "POLARS_SPMD_SECRET", ".polars-spmd-secret"
REMEDY = (
    f"Ranks on several nodes need the same one, or anyone could join them: copy ~/{_FILE} to all "
    f"nodes, or give them the same long random {_VARIABLE}"
)


def user_secret() -> bytes:
    """From the environment, or else from the home folder, which a cluster's nodes mostly share."""
    if given := os.environ.get(_VARIABLE):
        return os.fsencode(given)
    try:
        path = Path.home() / _FILE
        if not path.exists():
            _create(path)
        secret, is_exposed = path.read_bytes().strip(), path.stat().st_mode & 0o077
    except (OSError, RuntimeError) as error:
        raise SPMDError(f"~/{_FILE} cannot be read or made: {error}. {REMEDY}") from None
    if is_exposed or not secret:
        raise SPMDError(
            f"{path} is empty, or open to other users; remove it, and a new one is made"
        )
    return secret


def _create(path: Path) -> None:
    """Of the ranks that do so at once, one wins, and none sees half a file."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=f"{_FILE}-") as file:
        file.write(secrets.token_hex(32))
        file.flush()
        os.fsync(file.fileno())
        with suppress(FileExistsError):
            os.link(file.name, path)
