"""Torch tensors, carried by the communicator itself and by real process groups on loopback."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numpy as np
import pytest

import polars_spmd as spmd
from polars_spmd.collectives.algorithms import torch_backend
from polars_spmd.collectives.algorithms.torch_group import TorchGroup
from polars_spmd.collectives.api.communicator import endpoint_of, use_torch_backend
from polars_spmd.collectives.bootstrap import launch
from polars_spmd.collectives.bootstrap.tcp_job import disconnect
from tests.collectives.algorithms.checks import operand_of
from tests.collectives.support import PATIENCE, eventually, tuned, wait_for
from tests.collectives.tcp_ranks import run_on_tcp
from tests.support.mpi_launch import run_script

torch = pytest.importorskip("torch", reason="needs torch, which `make test-torch` installs")

OPS = {"sum": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}
DTYPES = ["bool", "uint8", "int16", "int64", "float16", "bfloat16", "float64", "complex64"]
either_way = pytest.mark.parametrize("backend", [None, "gloo"])


def run_ranks(body, backend="gloo", ranks=3):
    def run(comm):
        if backend is not None:
            use_torch_backend(comm, backend, "127.0.0.1")
        return body(comm)

    return spmd.run_threads(run, ranks)


@pytest.fixture
def calls(monkeypatch):
    """One entry for each call that a rank has made to its process group."""
    made, complete = [], TorchGroup._complete
    monkeypatch.setattr(TorchGroup, "_complete", lambda *args: made.append(complete(*args)))
    return made


def assert_same(got, expected):
    assert type(got) is torch.Tensor
    assert not got.requires_grad
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def assert_collectives(comm, operands, ops=OPS):
    mine, last = operands[comm.rank], comm.size - 1
    before = mine.clone()
    for op in ops:
        whole = reduce(OPS[op], operands).detach()
        assert_same(comm.allreduce(mine, op), whole)
        at_root = comm.reduce(mine, op, last)
        assert (at_root is None) == (comm.rank != last)
        assert_same(whole if at_root is None else at_root, whole)
        if mine.ndim:
            assert_same(comm.reducescatter(mine, op), whole.tensor_split(comm.size)[comm.rank])
    assert_moves(comm, operands)
    assert_same(mine.detach(), before)


def assert_moves(comm, operands):
    mine, last = operands[comm.rank], comm.size - 1
    comm.send(mine, last)
    results = [comm.allgather(mine), comm.alltoall([mine] * comm.size)]
    if gathered := comm.gather(mine, last):
        results += [gathered, [comm.recv(rank) for rank in range(comm.size)]]
    for result in results:
        for got, expected in zip(result, operands, strict=True):
            assert_same(got, expected)
            got.detach().zero_()
    assert_same(comm.broadcast(mine if comm.rank == last else None, last), operands[last])
    assert_same(comm.scatter(torch.stack([mine] * comm.size), last), operands[last])


@either_way
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(backend, dtype):
    operands = [torch.from_numpy(operand_of(r, (7, 2), "int64") + 1) for r in range(3)]
    operands = [operand.to(getattr(torch, dtype)) for operand in operands]
    ops = ["sum", "prod"] if dtype == "complex64" else OPS
    run_ranks(lambda comm: assert_collectives(comm, operands, ops), backend)


@either_way
@pytest.mark.parametrize(
    "shaped",
    [
        pytest.param(lambda x: x[0, 0], id="0-d"),
        pytest.param(lambda x: x[:0], id="empty"),
        pytest.param(lambda x: x[:1, 1], id="one element"),
        pytest.param(lambda x: x.T[:, ::2], id="strided"),
        pytest.param(lambda x: x.requires_grad_() * 2, id="with a gradient"),
        pytest.param(lambda x: (x * 1j).conj().imag, id="lazily negated"),
        pytest.param(lambda x: x.repeat(20_001, 1), id="large"),
        pytest.param(lambda x: x.where(x != 3, torch.nan), id="NaN"),
    ],
)
def test_layouts(backend, shaped):
    operands = [shaped(torch.from_numpy(operand_of(rank, (5, 4)))) for rank in range(3)]
    run_ranks(lambda comm: assert_collectives(comm, operands, ["sum", "max"]), backend)


@either_way
def test_ranks_may_gather_different_things(backend):
    operands = [torch.ones(3, dtype=torch.int8), torch.ones(0), torch.rand(2, 5).double()]

    def run(comm):
        assert_moves(comm, operands)
        mixed = comm.allgather([operands[0], np.ones(2), {"inside": operands[2][:, 1]}][comm.rank])
        assert [type(each) for each in mixed] == [torch.Tensor, np.ndarray, dict]
        assert_same(mixed[2]["inside"], operands[2][:, 1])
        mine = np.ones(2, "float32") if comm.rank else torch.ones(2)
        total = comm.allreduce(mine)
        assert (type(total), total.tolist()) == (type(mine), [3, 3])

    run_ranks(run, backend)


def test_bfloat16_rounds_as_torch_does():
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16)
    operands = [every, every[torch.randperm(len(every), generator=torch.manual_seed(0))]]
    run_ranks(lambda comm: assert_collectives(comm, operands), None, ranks=2)


def test_tensors_that_cannot_be_reduced_are_refused():
    def run(comm):
        with pytest.raises(TypeError, match="dtype float8_e5m2; cast"):
            comm.allreduce(torch.ones(2).to(torch.float8_e5m2 if comm.rank else torch.float32))
        with pytest.raises(TypeError, match="a sparse, quantized"):
            comm.allreduce(torch.ones(2).to_sparse())
        with pytest.raises(spmd.CollectiveMismatchError, match=r"rank 1: shape \(3,\)"):
            comm.allreduce(torch.ones(2 + comm.rank))
        assert comm.allreduce(torch.nn.Parameter(torch.ones(1))).item() == 2

    run_ranks(run, ranks=2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_gloo_carries_tensors_unless_an_algorithm_is_given(calls, ranks):
    def run(comm):
        comm.allreduce(torch.ones(2))
        comm.allreduce(torch.ones(2), algorithm="ring")
        comm.allreduce(np.ones(2))
        comm.broadcast(torch.ones(2))

    run_ranks(run, ranks=ranks)
    # One call on connecting, and nothing to broadcast to on a single rank.
    assert len(calls) == {1: 2, 2: 6}[ranks]
    assert not torch.distributed.is_initialized()


def test_gloo_gives_all_ranks_the_same_bits():
    def run(comm):
        values = np.random.default_rng(comm.rank).lognormal(0, 10, 100_003).astype("float32")
        return comm.allreduce(torch.from_numpy(values)).numpy().tobytes()

    assert len(set(run_ranks(run))) == 1


def test_collectives_of_two_groups_may_start_in_any_order(monkeypatch):
    # Some ranks hear of each start through others.
    monkeypatch.setattr(launch, "_settings", tuned(fan_out=2))

    def run(comm):
        other = comm.split(0, key=-comm.rank)
        use_torch_backend(other, "gloo", "127.0.0.1")
        work = []
        for number in range(24):
            group = other if number % 3 else comm
            with spmd.reserve_op_id(group) as op_id:
                work.append((number, group, op_id))
        random.Random(comm.rank).shuffle(work)

        def check(number, group, op_id):
            mine = torch.full((5,), number)
            if number % 2:
                assert_same(group.allreduce(mine, op_id=op_id), mine * 5)
            else:
                assert_same(sum(group.allgather(mine, op_id=op_id)), mine * 5)

        with ThreadPoolExecutor(len(work)) as pool:
            list(pool.map(check, *zip(*work, strict=True)))

    run_ranks(run, ranks=5)


def test_a_rank_that_gives_up_at_the_start_leaves_the_group_in_step(monkeypatch):
    on_start, has_given_up = torch_backend.TorchBackend._on_start, threading.Event()

    def give_up_once(self, operation, job_for):
        ticket = on_start(self, operation, job_for)
        if operation.rank == 1 and not has_given_up.is_set():
            queue = operation.before_start
            operation.before_start = lambda payload: (operation.fail(KeyError()), queue(payload))
            has_given_up.set()
        return ticket

    def run(comm):
        if comm.rank == 1:
            monkeypatch.setattr(torch_backend.TorchBackend, "_on_start", give_up_once)
        with pytest.raises(KeyError):
            comm.allreduce(torch.ones(9))
        assert comm.allreduce(torch.ones(2)).tolist() == [3, 3]

    run_ranks(run)


def test_a_failure_in_torch_on_one_rank_raises_on_all(monkeypatch):
    original, others_wait = TorchGroup.reduce, threading.Event()

    def fail_on_rank_1(self, tensor, op, root):
        if op == "prod" and self._rank == 1:
            wait_for(others_wait)
            raise MemoryError("no room")
        if op == "prod":
            others_wait.set()
        original(self, tensor, op, root)

    def run(comm):
        for op in ("prod", "sum"):
            with pytest.raises(spmd.SPMDError, match="gloo backend has failed; create the group"):
                comm.allreduce(torch.ones(2), op)
        assert comm.allreduce(torch.ones(2), algorithm="tree").tolist() == [3, 3]

    monkeypatch.setattr(TorchGroup, "reduce", fail_on_rank_1)
    monkeypatch.setattr(torch_backend, "_LOSS_GRACE", 0)
    run_ranks(run)


def test_a_rank_that_dies_while_others_wait_in_gloo_is_lost(monkeypatch):
    original, comms = TorchGroup.reduce, {}

    def die_on_rank_2(self, tensor, op, root):
        if op == "prod" and self._rank == 2:
            return disconnect(comms[2])
        return original(self, tensor, op, root)

    def run(comm):
        comms[comm.rank] = comm
        use_torch_backend(comm, "gloo", "127.0.0.1")
        thread = torch_backend.backend_of(endpoint_of(comm).channel).thread
        with pytest.raises(spmd.SPMDError if comm.rank == 2 else spmd.RankLostError):
            comm.allreduce(torch.ones(2), "prod")
        eventually(lambda: not thread.is_alive())

    monkeypatch.setattr(TorchGroup, "reduce", die_on_rank_2)
    monkeypatch.setattr(torch_backend, "_LOSS_GRACE", PATIENCE)
    run_on_tcp(run, 3)


@pytest.mark.parametrize(
    ("backend", "address", "error", "message"),
    [
        ("mpi", "127.0.0.1", ValueError, "'gloo' or 'nccl', not 'mpi'"),
        ("gloo", "", spmd.SPMDError, "cannot listen on the address ''"),
        ("nccl", "127.0.0.1", spmd.SPMDError, "nccl"),
    ],
)
def test_a_rank_that_cannot_join_is_an_error_on_all(backend, address, error, message):
    def run(comm):
        with pytest.raises(error, match=message):
            use_torch_backend(comm, *((backend, address) if comm.rank else ("gloo", "127.0.0.1")))
        use_torch_backend(comm, "gloo", "127.0.0.1")
        assert comm.allreduce(torch.ones(1)).item() == 2

    run_ranks(run, None, ranks=2)


def test_the_group_ends_with_the_communicator():
    def run(comm):
        backend = torch_backend.backend_of(endpoint_of(comm).channel)
        comm.close()
        eventually(lambda: not backend.thread.is_alive())
        assert torch_backend.backend_of(endpoint_of(comm).channel) is None

    run_ranks(run)


def test_processes_can_use_their_own_default_group_too_and_exit_cleanly(tmp_path):
    job = f"""
        import torch
        import polars_spmd as spmd
        from polars_spmd.collectives.api.communicator import use_torch_backend

        comm = spmd.world(timeout=60)
        use_torch_backend(comm, "gloo", "127.0.0.1")
        torch.distributed.init_process_group(
            "gloo", "file://{tmp_path}/store", rank=comm.rank, world_size=comm.size
        )
        theirs = comm.allreduce(torch.ones(1))
        torch.distributed.all_reduce(theirs)
        torch.distributed.destroy_process_group()
        assert comm.allreduce(theirs).item() == 8
    """
    assert run_script(job, 2, timeout=100, env={"GLOO_SOCKET_IFNAME": "lo"}).returncode == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@either_way
def test_tensors_stay_on_their_gpu(backend):
    operands = [torch.from_numpy(operand_of(rank, (7, 2))).cuda() for rank in range(3)]
    run_ranks(lambda comm: assert_collectives(comm, operands), backend)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl():
    job = """
        import torch
        import polars_spmd as spmd
        from polars_spmd.collectives.api.communicator import use_torch_backend
        from tests.collectives.algorithms.checks import operand_of
        from tests.collectives.algorithms.tensors.test_backends import assert_collectives

        comm = spmd.world(timeout=60)
        torch.cuda.set_device(comm.rank)
        use_torch_backend(comm, "nccl", "127.0.0.1")
        assert_collectives(comm, [torch.from_numpy(operand_of(r, (7, 2))).cuda() for r in (0, 1)])
    """
    assert run_script(job, 2, timeout=100, env={"NCCL_SOCKET_IFNAME": "lo"}).returncode == 0
