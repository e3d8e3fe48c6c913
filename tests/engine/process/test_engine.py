"""What `ProcessEngine` does beyond the conformance suite."""

import contextlib
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

import polars as pl
import psutil
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.engine.process import local
from tests.engine.cli.support import is_running
from tests.engine.remote.support import die, wait_until

IDS = pl.LazyFrame({"id": range(4)})


@pytest.fixture(scope="module")
def engine():
    IDS.group_by("id").len().collect()  # A fork would now lack Polars' threads.
    with spmd.ProcessEngine(2) as engine:
        yield engine


def seen_by(engine, function):
    query = IDS.select(pl.col("id").map_elements(lambda _: repr(function()), pl.String))
    return set(query.collect(engine=engine)["id"])


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"ranks": 0}, ValueError, "at least 1"),
        ({"ranks": "2"}, ValueError, "whole number"),
        ({"threads": 0}, ValueError, "threads must be"),
        ({"comm": None}, TypeError, "no option 'comm'"),
        ({"hosts": 3}, TypeError, "hosts must be text"),
        ({"hosts": "a;b"}, ValueError, "is not a host"),
        ({"ranks": 3, "hosts": ["a:1", "b:1"]}, ValueError, "adds up to 2"),
        ({"ranks": 1, "memory_limit": "much"}, ValueError, "memory_limit must be"),
    ],
)
def test_bad_options_leave_no_process(options, error, text):
    before = psutil.Process().children()
    with pytest.raises(error, match=text):
        spmd.ProcessEngine(**options)
    assert set(psutil.Process().children()) <= set(before)


def test_ranks_are_fresh_interpreters_without_mpi_or_ray(engine):
    assert seen_by(engine, lambda: {"pytest", "mpi4py", "ray"} & {*sys.modules}) == {"set()"}


def test_a_rank_starts_no_ranks_of_its_own(engine):
    with pytest.raises(spmd.SPMDError, match="itself a rank"):
        engine.run(lambda _: spmd.ProcessEngine(1))


def test_the_next_query_sees_the_drivers_process(engine, tmp_path, monkeypatch):
    def state():
        import only_here

        variables = [os.environ.get(name) for name in ("ADDED", "HOME")]
        return os.getcwd(), sys.path, sys.argv, variables, only_here.VALUE, str(pl.Series([1 / 3]))

    def fixed():
        return [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")]

    before = seen_by(engine, fixed)
    (tmp_path / "only_here.py").write_text("VALUE = 7")
    with monkeypatch.context() as patch, pl.Config(float_precision=2):
        patch.chdir(tmp_path)
        patch.syspath_prepend(tmp_path)
        patch.delenv("HOME", raising=False)
        for name in ("ADDED", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"):
            patch.setenv(name, "5")
        assert seen_by(engine, state) == {repr(state())}
        assert seen_by(engine, fixed) == before
    assert seen_by(engine, lambda: ("ADDED" in os.environ, str(tmp_path) in sys.path)) == {
        "(False, False)"
    }


def test_a_modules_top_level_does_not_run_on_the_ranks(engine, tmp_path, monkeypatch):
    source = f"open({str(tmp_path / 'runs')!r}, 'a').write('x')\n"
    source += "import sqlite3\nDATABASE = sqlite3.connect(':memory:')\n"
    source += "def answer(): return 42\ndef asked(): return DATABASE"
    (tmp_path / "with_effects.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    import with_effects

    assert seen_by(engine, with_effects.answer) == {"42"}
    with pytest.raises(spmd.SPMDError, match="`DATABASE` of with_effects cannot be sent"):
        seen_by(engine, with_effects.asked)
    assert (tmp_path / "runs").read_text() == "x"


def test_prints_and_logs_have_reached_the_driver_when_the_query_returns(engine, capsys, caplog):
    def noisy(value):
        print("row", value, "é")
        print(f"warning {value};", end="", file=sys.stderr)
        logging.getLogger("users").info("info %d", value)
        logging.getLogger("users").debug("below the driver's level")
        return value

    caplog.set_level(logging.INFO, "users")
    IDS.select(pl.col("id").map_elements(noisy, pl.Int64)).collect(engine=engine)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == [f"row {each} é" for each in range(4)]
    assert sorted(err.split(";")) == ["", *(f"warning {each}" for each in range(4))]
    assert sorted(caplog.messages) == [f"info {each}" for each in range(4)]


def test_a_ranks_own_log_file_is_written_too(engine, tmp_path, caplog):
    def work(own):
        logger = logging.getLogger("of a rank")
        logger.addHandler(logging.FileHandler(tmp_path / f"{own.rank}.log"))
        logger.warning("hello")

    engine.run(work)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["hello\n"] * 2
    assert caplog.messages == ["hello"] * 2


def test_ctrl_c_while_a_rank_is_started_leaves_no_process(monkeypatch):
    def interrupted(*arguments):
        worker = start(*arguments)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return worker

    before, start = psutil.Process().children(), local.LocalStarter.start
    monkeypatch.setattr(local.LocalStarter, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        spmd.ProcessEngine(1).run(lambda _: time.sleep(30))
    assert set(psutil.Process().children()) <= set(before)


def test_an_error_names_the_udfs_file(engine):
    with pytest.raises(ZeroDivisionError, match=r'File ".*test_engine.py", line \d+'):
        seen_by(engine, lambda: 1 / 0)


def test_frames_of_every_kind_pass_both_ways_in_several_pieces(engine):
    number = pl.int_range(400_000)
    text = pl.format("a text that is too long to stand in its view: {}", number)
    flat = pl.select(number=number, text=pl.when(number % 3 > 0).then(text))
    kind = (pl.col("number") % 5).cast(pl.String).cast(pl.Categorical)
    nested = flat.with_columns(kind=kind, pair=pl.concat_list("number", "number"))
    for rows in (flat, nested):
        assert_frame_equal(rows.lazy().collect(engine=engine), rows)


def test_each_rank_has_its_share_of_threads_in_every_library(monkeypatch):
    def threads(_):
        import numpy as np

        before = psutil.Process().num_threads()
        np.ones((300, 300)) @ np.ones((300, 300))
        names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
        added = psutil.Process().num_threads() - before
        return pl.thread_pool_size(), *(os.environ[name] for name in names), added

    for name in local.children.THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("polars_spmd.engine.process.engine.usable_cores", lambda: 2)
    monkeypatch.setattr(local, "usable_cores", lambda: 2)
    with spmd.ProcessEngine() as engine:
        assert engine.run(threads) == [(1, "1", "1", "1", 0)] * 2
        pids = engine.run(lambda _: os.getpid())
    assert not any(map(is_running, pids))


def test_a_stranger_on_a_ranks_port_is_dropped_unread(engine, tmp_path):
    class Leaves:
        def __reduce__(self):
            return Path.touch, (tmp_path / "decoded",)

    ranks = [psutil.Process(pid) for pid in engine.run(lambda _: os.getpid())]
    ports = [e.laddr for rank in ranks for e in rank.net_connections() if e.status == "LISTEN"]
    assert [each.ip for each in ports] == ["127.0.0.1"] * 2
    for port in ports:
        with socket.create_connection(port, 30) as stranger, contextlib.suppress(ConnectionError):
            stranger.sendall(pickle.dumps(Leaves()))
            assert stranger.recv(100) == b""
    assert [rank.cmdline()[1:] for rank in ranks] == [local.children.command("worker")[1:]] * 2
    assert IDS.sum().collect(engine=engine).item() == 6
    assert not (tmp_path / "decoded").exists()


def test_a_killed_rank_is_named_with_its_signal_and_a_frozen_one_is_ended(engine, monkeypatch):
    with pytest.raises(spmd.RankLostError) as caught:
        engine.run(lambda own: own.rank and die())
    report = "".join(traceback.format_exception(caught.value))
    assert f"rank 1 on {socket.gethostname()} was killed by SIGKILL" in report
    assert "memory_limit" in report
    monkeypatch.setattr("polars_spmd.engine.remote.worker_pool._SURVIVOR_PATIENCE", 0.5)
    dead, frozen = engine.run(lambda _: os.getpid())
    os.kill(frozen, signal.SIGSTOP)
    os.kill(dead, signal.SIGKILL)
    assert IDS.sum().collect(engine=engine).item() == 6
    wait_until(lambda: not is_running(frozen))
