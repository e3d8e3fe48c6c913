"""The ranks of a real `torchrun` join, and end together.

Starting torch takes seconds, so one job checks several things.
"""

import json
import os
import textwrap
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from polars_spmd.engine.host.capacity import usable_cores
from polars_spmd.engine.launcher.mpiexec import find_launcher
from tests.engine.cli.support import write_script
from tests.support.cluster import started_cluster
from tests.support.torchrun import free_port, torchrun

pytest.importorskip("torch")

PRELUDE = """
import json, os, signal, subprocess, sys, threading, time
sys.modules["mpi4py"] = None
import polars as pl, psutil
import polars_spmd as spmd
from polars_spmd.collectives.bootstrap import launch

os.chdir(os.path.dirname(__file__))
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
launch._settings = launch.ProtocolConfig(abort_grace=1.0)

def say(**findings):
    os.write(1, json.dumps([rank, findings]).encode() + b"\\n")

def error_of(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"

def total(engine):
    return engine.partitioned(pl.select(n=rank + 1)).sum().collect(engine=engine).item()

def listening():
    own = psutil.Process().net_connections("tcp")
    return [each.laddr.ip for each in own if each.status == "LISTEN"]
"""


def script_of(folder, source):
    return write_script(folder, PRELUDE + textwrap.dedent(source))


def findings_of(*jobs):
    """By name, what the ranks have said, in their order."""
    found = {}
    lines = [json.loads(line) for job in jobs for line in job.stdout.splitlines()]
    for _, findings in sorted(lines, key=lambda line: line[0]):
        for name, value in findings.items():
            found.setdefault(name, []).append(value)
    return found


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [*pool.map(lambda call: call(), calls)]


@pytest.fixture(scope="module")
def one_node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    source = """
        import torch, torch.distributed as dist
        from polars_spmd.engine.spmd.memory_options import read_options

        def size_in_child(_):
            with spmd.SPMDEngine() as own:
                return own.size

        def sizes_in_children():
            code = "import polars_spmd as spmd; print(spmd.world().size)"
            program = subprocess.check_output([sys.executable, "-W", "ignore", "-c", code])
            loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=size_in_child)
            return [int(program), *loader]

        def summed():
            dist.all_reduce(number := torch.tensor(rank + 1))
            return number.item()

        if rank == 0:
            say(children=sizes_in_children())
        engine = spmd.SPMDEngine()
        say(place=[engine.rank, engine.size, spmd.world().size], listening=listening())
        if rank == 1:
            say(children=sizes_in_children())
        say(threads=pl.thread_pool_size(), sharing=read_options(None, None).ranks_on_host)

        say(sums=total(engine))
        dist.init_process_group("gloo")
        say(sums=[summed(), total(engine)])
        engine.close()
        engine = spmd.SPMDEngine()
        say(sums=summed())
        dist.destroy_process_group()
        say(sums=total(engine))

        words = pl.LazyFrame({"word": ["a", "b"]})
        hashed = words.select(pl.col("word").map_elements(lambda word: hash(word), pl.Int64))
        say(hashing=error_of(lambda: hashed.collect(engine=engine)))
        say(sink=error_of(lambda: words.sink_csv("words.csv")))

        # Without a process group, a rank that has ended still delivers what it has sent.
        if rank == 1:
            spmd.world().send("last words", 0)
        else:
            say(barrier=error_of(engine.comm.barrier))
            time.sleep(1.5)
            say(received=spmd.world().recv(1))
    """
    job = torchrun([script_of(folder, source)], folder, env={"PYTHONHASHSEED": "random"})
    return folder, findings_of(job)


def test_ranks_join_without_mpi_and_listen_on_loopback(one_node):
    folder, found = one_node
    assert found["place"] == [[0, 2, 2], [1, 2, 2]]
    assert found["listening"] == [["127.0.0.1"]] * 2
    assert not [*folder.rglob("polars-spmd-*")]


def test_engines_and_a_process_group_come_and_go_in_any_order(one_node):
    assert one_node[1]["sums"] == [3, [3, 3], 3, 3] * 2


def test_children_are_no_ranks_before_or_after_joining(one_node):
    assert one_node[1]["children"] == [[1, 1]] * 2


def test_ranks_share_the_cores_and_the_memory(one_node):
    half = max(1, int(min(usable_cores() / 2, usable_cores(2))))
    threads = int(os.environ.get("POLARS_MAX_THREADS", half))
    assert (one_node[1]["threads"], one_node[1]["sharing"]) == ([threads] * 2, [2, 2])


def test_a_udf_that_hashes_needs_one_seed(one_node):
    assert ["PYTHONHASHSEED" in each for each in one_node[1]["hashing"]] == [True, True]


def test_a_sink_without_the_engine_is_written_once(one_node):
    folder, found = one_node
    (refusal,) = filter(None, found["sink"])
    assert "they were written once" in refusal
    assert pl.read_csv(folder / "words.csv").height == 2


def test_a_rank_that_has_ended_fails_collectives_but_delivers(one_node):
    assert one_node[1]["barrier"][0].startswith("RankLostError: rank 1 has exited")
    assert one_node[1]["received"] == ["last words"]


def test_a_child_that_imports_the_package_first_is_no_rank_and_mpirun_starts_a_job(tmp_path):
    """Without a log folder, in which the ranks would meet."""
    source = f"""
        import os, subprocess, sys
        import torch

        code = "import os, polars_spmd; os.write(1, b'%d' % polars_spmd.world().size)"
        child, sizes = [sys.executable, "-c", code], []
        if os.environ["RANK"] == "1":
            sizes += map(subprocess.check_output, (child, {find_launcher().command(3)} + child))
        import polars_spmd
        if gathered := polars_spmd.world().gather(sizes):
            print(gathered)
    """
    command = [f"--log-dir={os.devnull}", write_script(tmp_path, source)]
    job = torchrun(command, tmp_path, env={"TMPDIR": str(tmp_path)})
    assert job.stdout == "[[], [b'1', b'333']]\n"
    assert job.stderr.count("RuntimeWarning: this process works alone") == 1
    assert not [*tmp_path.glob("polars-spmd-*")]


def test_every_way_to_end_early_fails_the_job_and_a_restart_joins_again(tmp_path):
    source = """
        if attempt == 0 and rank == 1:
            sys.exit(0)
        if attempt == 0:
            say(absent=error_of(lambda: spmd.SPMDEngine(timeout=0.3)))
            say(exited=error_of(spmd.SPMDEngine))
            sys.exit(1)

        engine = spmd.SPMDEngine(checkpoint_dir="saved", resume=True)
        pl.scan_parquet("counter").select(pl.col("n") + 1).sink_parquet("counter", engine=engine)
        if attempt == 1:
            engine.close()
            if rank == 1:
                threading.Thread(target=threading.Event().wait).start()
                raise KeyError("no such key")
            say(raised=error_of(spmd.world))
        elif attempt == 2:
            if rank == 1:
                os._exit(0)
            say(vanished=error_of(engine.comm.barrier))
            threading.Event().wait()
        else:
            say(sums=total(engine))
    """
    pl.select(n=0).write_parquet(tmp_path / "counter")
    job = torchrun(["--max-restarts=3", script_of(tmp_path, source)], tmp_path, timeout=110)

    found = findings_of(job)
    wanted = "for rank 1 to create an engine or call world()"
    assert found.pop("absent") == [
        f"CollectiveTimeoutError: timed out after 0.3 s waiting {wanted}"
    ]
    assert found == {
        "exited": [f"RankLostError: a rank of this node has exited during the wait {wanted}"],
        "raised": ["KeyError: 'no such key'"],
        "vanished": ["RankLostError: rank 1 has died or disconnected"],
        "sums": [3, 3],
    }
    assert pl.read_parquet(tmp_path / "counter").item() == 1
    assert [*tmp_path.glob("saved/*"), *tmp_path.glob(".spmd-*")] == []


def test_a_rank_that_ends_releases_those_that_wait_for_it_in_torch(tmp_path):
    """Inside mpirun, whose own variables speak of one rank."""
    source = """
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        kept_by_a_model = dist.group.WORLD
        say(sums=total(spmd.SPMDEngine()))
        if rank == 0:
            dist.destroy_process_group()
        else:
            dist.barrier()
    """
    mpirun = find_launcher().command(1)
    job = torchrun([script_of(tmp_path, source)], tmp_path, before=mpirun, check=False)
    assert job.returncode != 0
    assert job.stdout.count('{"sums": 3}') == 2
    assert "dist.barrier()" in job.stderr


def test_nodes_that_disagree_on_restarts_join_and_a_killed_rank_ends_both(tmp_path):
    """The first node restarts alone, and leaves a stale address in the store."""
    source = """
        if rank == 0 and attempt == 0:
            error_of(lambda: spmd.world(timeout=0.2))
            open("stale", "w").close()
            sys.exit(1)
        while not os.path.exists("stale"):
            time.sleep(0.05)
        engine = spmd.SPMDEngine()
        say(sums=total(engine), listening=listening())
        engine.comm.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        engine.comm.barrier()
    """
    script = script_of(tmp_path, source)

    def node(number, host):
        options = ["--nnodes=2", f"--node-rank={number}", f"--max-restarts={1 - number}"]
        command = [*options, "--master-addr=alpha", script]
        # As on Debian, where a host's own name is a loopback address.
        own_name = f"mount --bind {tmp_path}/{host} /etc/hosts"
        before = [*cluster.on(host), "sh", "-c", f'{own_name}; exec "$@"', "sh"]
        return lambda: torchrun(command, tmp_path, ranks=1, before=before, check=False)

    with started_cluster(tmp_path) as cluster:
        (tmp_path / "alpha").write_text("127.0.1.1 alpha\n")
        (tmp_path / "beta").write_text("127.0.1.1 beta\n10.213.0.1 alpha\n")
        jobs = together(node(0, "alpha"), node(1, "beta"))

    assert findings_of(*jobs) == {"sums": [3, 3], "listening": [["10.213.0.1"], ["10.213.0.2"]]}
    assert [job.returncode for job in jobs] == [1, 1]
    assert "RankLostError: rank 1 has died" in jobs[0].stderr


def test_nodes_need_the_same_secret_and_rank_0_may_host_the_store(tmp_path):
    """Inside srun, which numbers as many tasks in another order."""
    source = """
        import torch.distributed as dist
        from polars_spmd.collectives.bootstrap import torchrun_rendezvous

        if rank:  # It then hears of the refusal long after rank 0 could have tried again.
            torchrun_rendezvous._MIN_PAUSE = 0.5
        os.environ["HOME"] += f"/of rank {rank}"
        os.mkdir(os.environ["HOME"])
        refusal = error_of(spmd.world)
        os.environ["POLARS_SPMD_SECRET"] = "shared"
        engine = spmd.SPMDEngine()
        dist.init_process_group("gloo")
        say(refusal=refusal, rank=engine.rank, sums=total(engine))
        dist.destroy_process_group()
    """
    script, port = script_of(tmp_path, source), free_port()

    def node(number):
        env = {
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "SLURM_STEP_NUM_TASKS": "2",
            "SLURM_PROCID": str(number),
        }
        options = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
        command = [*options, "--local-addr=127.0.0.1", script]
        return lambda: torchrun(command, tmp_path, ranks=1, env=env)

    found = findings_of(*together(node(0), node(1)))
    assert (found["rank"], found["sums"]) == ([0, 1], [3, 3])
    assert all("has another secret" in e and "POLARS_SPMD_SECRET" in e for e in found["refusal"])
    assert (tmp_path / "of rank 0" / ".polars-spmd-secret").stat().st_mode & 0o777 == 0o600
