"""Hands a communicator's tensor collectives to `torch.distributed`."""

from polars_spmd.collectives.algorithms.torch_backend import TorchBackend, backend_of
from polars_spmd.collectives.api.communicator import Communicator


def use_torch_backend(comm: Communicator, backend: str, address: str) -> None:
    """Have "gloo" or "nccl" carry the array collectives of `comm` for tensors, until it ends.

    Collective, and no other collective of `comm` may run meanwhile. This rank listens on `address`.
    """
    with comm._operation("use_torch_backend", None) as operation:
        if backend_of(operation.channel) is not None:
            raise ValueError("this communicator already has a torch backend")
        TorchBackend(operation.channel, backend, address).connect(operation)
