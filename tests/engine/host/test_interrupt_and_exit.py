"""Ctrl-C, and the end of the interpreter, while queries run on real processes."""

import textwrap

import pytest

from tests.support.mpi_launch import run_script

PRELUDE = """
import signal
# Before Polars adds its own. A process that is started in the background ignores the signal.
signal.signal(signal.SIGINT, signal.default_int_handler)

import asyncio, os, threading
import polars as pl, polars_spmd as spmd, pytest
from tests.engine.support import Endless, assert_usable, own_numbers, query_threads

engine = spmd.SPMDEngine()

def press_ctrl_c_on_the_last_rank():
    if engine.rank == engine.size - 1:
        os.kill(os.getpid(), signal.SIGINT)
"""


def run(body, ranks, **options):
    return run_script(PRELUDE + textwrap.dedent(body), ranks, **options)


@pytest.mark.parametrize("ranks", [1, 3])
def test_ctrl_c_on_one_rank_stops_the_query_on_all_and_the_engine_goes_on(ranks):
    run(
        """
        import sys
        from tests.collectives.support import eventually

        def is_waiting():
            frame = sys._current_frames()[threading.main_thread().ident]
            return frame.f_code.co_name in ("wait", "get", "select")

        def press_when_waiting():
            # Another rank may hear of the Ctrl-C before its source starts, and never wait again.
            if engine.rank == engine.size - 1:
                eventually(is_waiting)
                press_ctrl_c_on_the_last_rank()

        async def in_a_task(query):
            with spmd.collective_id_scope(engine.comm, "task"):
                await query.collect_async(engine=engine)

        def in_a_loop(query):
            try:
                asyncio.run(in_a_task(query))
            finally:  # The engine does not block an event loop until Polars has stopped.
                eventually(lambda: not query_threads())

        for call in (
            lambda query: query.collect(engine=engine),
            lambda query: query.collect(engine=engine, background=True).fetch_blocking(),
            lambda query: next(query.collect_batches(engine=engine)),
            in_a_loop,
        ):
            endless = Endless(engine, press_when_waiting)
            is_last = engine.rank == engine.size - 1
            with pytest.raises(KeyboardInterrupt if is_last else spmd.QueryCancelledError):
                call(endless.query)
            assert_usable(engine)
            if endless.started.is_set():
                endless.wait_until_stopped()
        engine.close()
        """,
        ranks,
    )


def test_ctrl_c_while_a_background_query_is_started_stops_it():
    run(
        """
        from polars_spmd.engine.spmd.planners import Planners

        endless, submit = Endless(engine), Planners.submit

        def interrupted(*arguments, **options):
            submit(*arguments, **options)
            endless.started.wait()
            raise KeyboardInterrupt

        Planners.submit = interrupted
        with pytest.raises(KeyboardInterrupt):
            endless.query.collect(engine=engine, background=True)
        endless.wait_until_stopped()
        assert_usable(engine)
        engine.close()
        """,
        1,
    )


def test_ctrl_c_that_is_not_caught_ends_the_job():
    body = """
        with engine:
            Endless(engine, press_ctrl_c_on_the_last_rank).query.collect(engine=engine)
    """
    job = run(body, 3, check=False)
    assert job.returncode != 0
    assert "KeyboardInterrupt" in job.stderr


@pytest.mark.parametrize("ranks", [1, 3])
def test_exit_stops_unfinished_queries_of_an_engine_that_was_never_closed(ranks):
    job = run(
        """
        from tests.engine.support import table_from

        def forever():
            while True:
                yield range(1000)

        endless = Endless(engine)
        running = endless.query.collect(engine=engine, background=True)
        reader = table_from(engine, forever).collect_batches(engine=engine)
        next(reader)
        endless.started.wait()
        engine.comm.barrier()
        # Some are still being planned, and other ranks never start the last ones.
        table = own_numbers(engine)
        for _ in range(10 * (engine.rank + 1)):
            table.collect(engine=engine, background=True)
        """,
        ranks,
    )
    assert job.stderr == ""


def test_a_thread_that_outlives_the_main_one_can_still_start_queries():
    body = """
        table = own_numbers(engine)

        def work():
            threading.main_thread().join()
            print(table.collect(engine=engine, background=True).fetch_blocking().height)

        threading.Thread(target=work).start()
    """
    assert run(body, 1).stdout == "4\n"
