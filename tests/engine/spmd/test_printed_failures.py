"""What a person reads when a job fails, warns or is interrupted."""

import errno
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import traceback

import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.common.text import escaped, expression_text, show_ranks
from polars_spmd.common.tracebacks import FULL_TRACEBACKS
from polars_spmd.engine.launcher.supervision import ProcessTree
from polars_spmd.streaming.storage import local
from tests.collectives.support import PATIENCE
from tests.engine.cli.support import COMMAND, write_script
from tests.support.mpi_launch import environment, run_script, without_progress
from tests.support.ranks import on_ranks

ODD = "a\nb\x1b[31m"
SHOWN = r"a\nb\x1b[31m"


def test_warnings_and_a_failed_cast_are_printed_once_at_the_users_line():
    source = """
        import warnings
        import polars as pl, polars_spmd as spmd

        with spmd.SPMDEngine() as engine:
            texts = ["1", "x" if engine.rank == 2 else "2"]
            table = engine.partitioned(pl.DataFrame({"text": texts, "n": [1, 2]}))
            falls_back = table.select(pl.col("n").rank("random", seed=1))
            with warnings.catch_warnings(record=True) as caught:
                falls_back.collect(engine=engine)
            assert [each.category for each in caught] == [spmd.FallbackWarning]

            falls_back.collect(engine=engine)
            with warnings.catch_warnings(action="default" if engine.rank == 3 else "ignore"):
                table.select(pl.col("n").rank("random", seed=2)).collect(engine=engine)
            table.sort("n").join_asof(table.sort("n"), on="n", by="text").collect(engine=engine)

            table.select(pl.col("text").cast(pl.Int8)).collect(engine=engine)
    """
    job = run_script(source, 4, check=False)
    assert job.returncode == 1
    assert len((job.stdout + job.stderr).splitlines()) <= 40
    for text in (
        "job.py:13: FallbackWarning",
        "job.py:15: FallbackWarning",
        "job.py:16: UserWarning: Sortedness",
        "Traceback",
        'job.py", line 18',
        "conversion from `str` to `i8` failed",
        "Raised on rank 2.",
    ):
        assert job.stderr.count(text) == 1, job.stderr
    assert (job.stderr.count("Warning"), job.stderr.count('File "')) == (3, 1), job.stderr


def test_different_errors_are_all_printed_and_equal_ones_once():
    source = """
        import polars_spmd as spmd

        comm = spmd.world()
        comm.barrier()
        if comm.rank == 1:
            raise KeyError("only here")
        raise ValueError("odd" if comm.rank == 3 else "even")
    """
    job = run_script(source, 4, check=False)
    assert job.returncode == 1
    for text in ("KeyError: 'only here'\nRaised on rank 1", ": odd\n", ": even\n"):
        assert job.stderr.count(text) == 1, job.stderr
    assert job.stderr.count("Traceback") == 2
    assert "ranks 0, 2 all raised ValueError at job.py:8" in job.stderr


def printed_error(work):
    with pytest.raises(ValueError, match="no twos") as caught:
        on_ranks(work, 3)
    return "".join(traceback.format_exception_only(caught.value))


def refuse_twos(value):
    if value == 2:
        raise ValueError("no twos")
    return value


def run_a_udf(engine):
    numbers = engine.partitioned(pl.DataFrame({"n": [engine.rank]}))
    numbers.select(pl.col("n").map_elements(refuse_twos, pl.Int64)).collect(engine=engine)


def test_the_note_has_the_frames_of_a_udf_and_no_others(monkeypatch):
    text = printed_error(run_a_udf)
    assert (text.count('File "'), text.count("ValueError: no twos")) == (1, 1)
    assert "Raised on rank 2:" in text
    assert "in refuse_twos" in text
    monkeypatch.setenv(FULL_TRACEBACKS, "1")
    assert "streaming/executor/" in printed_error(run_a_udf)


def test_thread_ranks_lose_no_error():
    together = threading.Barrier(3, timeout=PATIENCE)

    def work(engine):
        together.wait()
        raise ValueError(f"no twos, says {engine.rank}")

    text = printed_error(work)
    assert [text.count(f"says {rank}") for rank in range(3)] == [1, 1, 1]


INTERRUPTED = """
    import signal
    # Before Polars adds its own. A process that is started in the background ignores the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    import itertools, sys
    import polars as pl, polars_spmd as spmd
    from polars.io.plugins import register_io_source

    def batches(*_):
        for number in itertools.count():
            if number == 20 and engine.rank == 0:
                print("ready", flush=True)
            yield pl.select(n=pl.int_range(50_000).hash(number))

    with spmd.SPMDEngine() as engine:
        endless = engine.partitioned(register_io_source(batches, schema={"n": pl.UInt64}))
        endless.sink_parquet(sys.argv[1], engine=engine)
"""


@pytest.mark.timeout(60)
@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.mpi)])
def test_ctrl_c_is_one_line_and_status_130(ranks, tmp_path):
    start = [sys.executable] if ranks == 1 else [*COMMAND, "run", "-n", "3"]
    with subprocess.Popen(
        [*start, write_script(tmp_path, INTERRUPTED), tmp_path / "out.parquet"],
        env=environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        tree = ProcessTree(job.pid)
        try:
            assert job.stdout.readline() == "ready\n"
            tree.members()
            os.killpg(job.pid, signal.SIGINT)  # As a terminal does.
            output = without_progress("".join(job.communicate(timeout=40)))
        finally:
            tree.kill()
    assert (job.returncode, output.count("\n")) == (130, 1), output
    assert "KeyboardInterrupt" in output
    assert not (tmp_path / "out.parquet").exists()


def test_a_sink_that_runs_out_of_room_names_its_file(tmp_path):
    def work(engine):
        rows = pl.select(n=pl.int_range(50_000).hash(), key=pl.int_range(50_000) % 2)
        table = engine.partitioned(rows)
        for sink, kind in (
            (table.sink_parquet, pl.exceptions.ComputeError),
            (table.sink_csv, OSError),
        ):
            for target in tmp_path / ODD, pl.PartitionBy(tmp_path / ODD, key="key"):
                with pytest.raises(kind) as caught:
                    sink(target, engine=engine)
                assert str(caught.value).startswith(f"cannot write {tmp_path}/{SHOWN}: ")
        with (
            open("/dev/full", "wb", buffering=0) as file,
            pytest.raises(OSError, match="/dev/full"),
        ):
            table.sink_csv(file, engine=engine)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        on_ranks(work, 3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_disk_that_is_full_before_the_first_row_is_named_too(tmp_path, monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(local, "write_file", no_room)
    with pytest.raises(OSError, match=f"cannot write {tmp_path}/out.csv: No space") as caught:
        on_ranks(lambda e: pl.LazyFrame({"a": [1]}).sink_csv(tmp_path / "out.csv", engine=e), 3)
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.filterwarnings("ignore::polars_spmd.FallbackWarning")
def test_names_are_shown_as_text(tmp_path, caplog):
    path = tmp_path / f"{ODD}.parquet"
    pl.DataFrame({ODD: [1.0, 2.0]}).write_parquet(path)
    column, table = pl.col(ODD), pl.scan_parquet(path, glob=False)
    query = table.sort(ODD).group_by(ODD).agg(n=column.sum()).select(column.rank("random", seed=1))

    def work(engine):
        with spmd.collective_id_scope(engine.comm, ODD):
            query.collect(engine=engine.with_options(name=ODD))
        profiles = engine.profiles().select(pl.col(pl.String)).drop("error", "strategy")
        lines = [" ".join(row) for row in profiles.rows()]
        return [*engine.explain(query).split("\n"), *lines], engine.show_graph(
            query, raw_output=True
        )

    with (
        caplog.at_level(logging.DEBUG, "polars_spmd"),
        pytest.warns(spmd.FallbackWarning) as warned,
    ):
        (lines, graph), *_ = on_ranks(work, 3, fallback="warn")
    with pytest.raises(spmd.FallbackError) as caught:
        on_ranks(lambda engine: query.collect(engine=engine), 3, fallback="raise")
    messages = [str(caught.value), *(str(each.message) for each in warned)]
    assert all(SHOWN in each for each in messages)
    logged = [f"{each.query} {each.getMessage()}" for each in caplog.records]
    assert all(each.isprintable() for each in (*lines, *messages, *logged, *graph.split("\n")))
    assert not any(each.startswith("b") for each in lines)
    assert any(f"{SHOWN}.parquet" in each for each in lines)


def test_the_spelling_of_names_and_ranks():
    assert escaped(escaped(f"{ODD} \N{RIGHT-TO-LEFT OVERRIDE}\x9b é")) == rf"{SHOWN} \u202e\x9b é"
    assert expression_text(f'when(col("{ODD}"))\n\t.then(1)') == f'when(col("{SHOWN}")) .then(1)'
    assert (show_ranks([2]), show_ranks({7, 0, 1, 2})) == ("rank 2", "ranks 0-2, 7")
    assert str(spmd.SPMDError("a\x1b[2J\n  b")) == "a\\x1b[2J\n  b"
