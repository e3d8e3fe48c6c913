import socket
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

import polars_spmd as spmd
from tests.engine.remote.support import wait_until
from tests.support.local_ray import CPUS, on_actor


class Plain:
    def allgather(self, group, value):
        return spmd.group_communicator(group).allgather(value)


class Async:
    async def allgather(self, group, value):
        return spmd.group_communicator(group).allgather(value)


@pytest.fixture(scope="module")
def actors(ray):
    """A plain, a threaded and an async one."""
    plain = ray.remote(Plain)
    made = [plain.remote(), plain.options(max_concurrency=4).remote(), ray.remote(Async).remote()]
    yield made
    for actor in made:
        ray.kill(actor)


@pytest.fixture(autouse=True)
def no_groups_left(ray):
    yield
    spmd.destroy_all_collective_groups()


def allgather(ray, group):
    calls = [a.allgather.remote(group.name, at) for at, a in enumerate(group.actors)]
    return ray.get(calls, timeout=60)


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return range(port, port + 1)


def test_any_method_of_any_kind_of_actor_can_use_its_groups(ray, actors):
    group = spmd.create_collective_group(actors[::-1], name="all")
    pair = spmd.create_collective_group(actors[:2])

    assert (group.name, group.actors, group.backend) == ("all", actors[::-1], "tcp")
    for _ in range(6):  # The threaded actor's calls take turns on its threads.
        assert allgather(ray, group) == [[0, 1, 2]] * 3
        assert allgather(ray, pair) == [[0, 1]] * 2
    assert [on_actor(a, lambda _: spmd.group_communicator("all").rank) for a in actors] == [2, 1, 0]


def test_later_calls_can_use_a_split_or_shrunk_communicator(ray, actors):
    def derive(actor):
        comm = spmd.group_communicator("all")
        actor.derived = comm.split(0, key=-comm.rank), comm.shrink()

    def use(actor):
        rank = spmd.group_communicator("all").rank
        return [comm.allgather(rank) for comm in actor.derived]

    spmd.create_collective_group(actors, name="all")
    ray.get([actor.__ray_call__.remote(derive) for actor in actors], timeout=60)
    for _ in range(4):
        results = ray.get([actor.__ray_call__.remote(use) for actor in actors], timeout=60)
        assert results == [[[2, 1, 0], [0, 1, 2]]] * 3


def test_a_threaded_actor_can_keep_an_engine_between_calls(ray, actors):
    def start(actor):
        actor.engine = spmd.SPMDEngine(spmd.group_communicator("pair"))

    def count(actor):
        mine = actor.engine.partitioned(pl.DataFrame({"a": [1]}))
        return mine.collect(engine=actor.engine).height

    def on_both(function):
        return ray.get([actor.__ray_call__.remote(function) for actor in actors[:2]], timeout=60)

    spmd.create_collective_group(actors[:2], name="pair", timeout=20)
    on_both(start)
    assert [on_both(count) for _ in range(6)] == [[2, 2]] * 6


def test_a_pending_call_says_that_its_group_was_destroyed(ray, actors):
    def is_waiting(_):
        return bool(spmd.group_communicator("pair")._endpoint.tree.root.live)

    _, threaded = spmd.create_collective_group(actors[:2], name="pair").actors
    pending = threaded.allgather.remote("pair", 1)
    wait_until(lambda: on_actor(threaded, is_waiting))
    spmd.destroy_collective_group("pair")
    with pytest.raises(spmd.RankLostError, match="'pair' was destroyed"):
        ray.get(pending, timeout=60)


def test_finding_and_destroying(ray, actors):
    group = spmd.create_collective_group(actors, name="all")
    alone = spmd.create_collective_group(actors[:1])

    assert allgather(ray, alone) == [[0]]
    assert spmd.get_collective_group("all") is group
    assert spmd.get_collective_groups(actors[:1]) == [group, alone]
    assert spmd.get_collective_groups(actors[:2], backend="tcp") == [group]
    assert spmd.get_collective_groups(actors[:1], backend="gloo") == []
    spmd.destroy_collective_group("all")
    for call in (spmd.get_collective_group, spmd.destroy_collective_group):
        with pytest.raises(ValueError, match="no collective group named 'all'"):
            call("all")
    with pytest.raises(ValueError, match="in no collective group named 'all'"):
        allgather(ray, group)

    again = spmd.create_collective_group(actors[1:], name="all")
    with pytest.raises(ValueError, match="now names another"):
        spmd.destroy_collective_group(group)
    assert allgather(ray, again) == [[0, 1]] * 2
    spmd.destroy_all_collective_groups()
    assert spmd.get_collective_groups([]) == []


def test_bad_arguments(actors):
    spmd.create_collective_group(actors[:1], name="taken")
    for arguments, text in [
        (([],), "at least one"),
        (([actors[0], actors[0]],), "listed twice"),
        ((actors, "mpi"), "backend must be one of"),
        ((actors, "tcp", "taken"), "'taken' exists"),
    ]:
        with pytest.raises(ValueError, match=text):
            spmd.create_collective_group(*arguments)
    with pytest.raises(TypeError, match="actor handles"):
        spmd.create_collective_group([Plain()])


def test_threads_create_overlapping_groups_and_one_gets_each_name(ray, actors):
    def create(number):
        try:
            order = actors[::-1] if number % 2 else actors
            return spmd.create_collective_group(order, name=f"group {number // 2}")
        except ValueError:
            return None

    with ThreadPoolExecutor(8) as pool:
        groups = list(filter(None, pool.map(create, range(8))))
    assert len(groups) == 4
    for group in groups:
        assert allgather(ray, group) == [[0, 1, 2]] * 3


def test_only_one_call_at_a_time_has_the_root_scope(ray, actors):
    def barrier_on_own_thread(_):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(spmd.group_communicator("pair").barrier).result()

    def is_waiting(_):
        return bool(spmd.group_communicator("pair")._endpoint.tree.root.live)

    plain, threaded = spmd.create_collective_group(actors[:2], name="pair").actors
    with pytest.raises(spmd.ScopeError):
        on_actor(plain, barrier_on_own_thread)
    first = threaded.allgather.remote("pair", 1)
    wait_until(lambda: on_actor(threaded, is_waiting))
    with pytest.raises(spmd.ScopeError, match="Name a scope"):
        ray.get(threaded.allgather.remote("pair", 2))
    assert ray.get([plain.allgather.remote("pair", 0), first]) == [[0, 1]] * 2


def test_a_dead_member(ray, actors):
    mortal = ray.remote(Plain).remote()
    group = spmd.create_collective_group([*actors, mortal], name="all")
    waiting = [actor.allgather.remote("all", 0) for actor in actors]
    ray.kill(mortal)
    for call in waiting:
        with pytest.raises(spmd.RankLostError, match="rank 3"):
            ray.get(call, timeout=60)
    spmd.destroy_collective_group(group)

    options = {"name": "all", "address": "127.0.0.1", "ports": free_ports()}
    with pytest.raises(spmd.RankLostError, match="rank 1"):
        spmd.create_collective_group([actors[0], mortal], **options)
    on_actor(actors[0], lambda _: None)
    assert allgather(ray, spmd.create_collective_group(actors[:1], **options)) == [[0]]


def test_too_few_ports_and_an_actor_that_never_starts(ray, actors):
    with pytest.raises(spmd.SPMDError, match="are taken"):
        spmd.create_collective_group(actors, name="all", ports=free_ports())
    unplaced = ray.remote(Plain).options(num_cpus=CPUS + 1).remote()
    with pytest.raises(spmd.CollectiveTimeoutError, match="rank 1 has not answered"):
        spmd.create_collective_group([actors[0], unplaced], name="all", timeout=1)
    ray.kill(unplaced)
    assert allgather(ray, spmd.create_collective_group(actors, name="all")) == [[0, 1, 2]] * 3
