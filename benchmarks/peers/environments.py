"""Installs each peer, at its locked versions, in an environment of its own."""

import subprocess
import sys
from pathlib import Path

from benchmarks.folders import KEPT, REPOSITORY

# Where a peer's package has another name.
_PACKAGES = {"sail": "pysail", "ray_data": "ray"}


def ensure_environment(peer: str) -> Path:
    """Return the peer's interpreter."""
    folder, lock = KEPT / "peers" / peer, _lock(peer)
    python, installed = folder / "bin" / "python", folder / "installed.lock"
    if not installed.exists() or installed.read_text() != lock.read_text():
        print(f"Installing {peer} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        install = ["install", "--quiet", "--no-deps", "--requirement", lock]
        subprocess.run([python, "-m", "pip", *install], check=True)
        installed.write_text(lock.read_text())
    return python


def locked_version(peer: str) -> str:
    pins = (line.split()[0].split("==") for line in _lock(peer).read_text().splitlines())
    return dict(pins)[_PACKAGES.get(peer, peer)]


def _lock(peer: str) -> Path:
    return REPOSITORY / "requirements" / "peers" / f"{peer}.lock"
