"""Runs Python under `torchrun`."""

import socket
import sys

from tests.support.mpi_launch import run_command

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def torchrun(arguments, folder, *, ranks=2, before=(), env=None, **options):
    """One node of a job, with its logs in `folder`. The words `before` start torchrun itself."""
    command = [*before, *TORCHRUN, f"--nproc-per-node={ranks}", f"--log-dir={folder}/logs"]
    env = {"TORCH_CPP_LOG_LEVEL": "ERROR", "HOME": str(folder), **(env or {})}
    return run_command([*command, *arguments], env=env, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
