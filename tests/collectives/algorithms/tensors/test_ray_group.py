import importlib.util

import pytest

import polars_spmd as spmd
from tests.support.local_ray import started_ray

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("torch"), reason="needs the torch extra"
)


def test_a_gloo_group_carries_tensors_between_actors():
    ray = started_ray()

    @ray.remote
    class Trainer:
        def step(self):
            import torch

            from polars_spmd.collectives.algorithms.torch_backend import backend_of

            comm = spmd.group_communicator("gloo")
            total = comm.allreduce(torch.full((1000,), comm.rank + 1.0))
            is_carried = backend_of(comm._endpoint.channel) is not None
            return type(total).__name__, total.unique().tolist(), is_carried

    actors = [Trainer.remote() for _ in range(2)]
    try:
        for _ in range(2):  # The first process group must be gone before the second is made.
            group = spmd.create_collective_group(actors, "gloo", "gloo")
            assert spmd.get_collective_groups(actors, backend="gloo") == [group]
            assert ray.get([a.step.remote() for a in actors]) == [("Tensor", [3.0], True)] * 2
            spmd.destroy_collective_group(group)
    finally:
        for actor in actors:
            ray.kill(actor)
