"""In a real Jupyter kernel, whose sockets are files. The tests share it, in any order."""

import textwrap

import pytest

from tests.engine.cli.support import is_running
from tests.engine.remote.support import wait_until
from tests.support.mpi_launch import environment

jupyter_client = pytest.importorskip("jupyter_client")


class Notebook:
    def __init__(self, manager):
        self.manager, self._client = manager, manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(60)

    def run(self, cell, on_text=lambda text: None):
        """What the cell shows, by stream or MIME type. Another cell's output does not count."""
        shown = {}

        def note(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                shown[content["name"]] = shown.get(content["name"], "") + content["text"]
                on_text(content["text"])
            elif message["msg_type"] == "error":
                shown["error"] = f"{content['ename']}: {content['evalue']}"
            shown.update(content.get("data", {}))

        options = {"output_hook": note, "timeout": 60, "stop_on_error": False}
        self._client.execute_interactive(textwrap.dedent(cell), **options)
        return shown

    def close(self):
        self._client.stop_channels()


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    manager = jupyter_client.KernelManager(transport="ipc", ip=str(folder / "socket"))
    manager.connection_file = str(folder / "kernel.json")
    manager.start_kernel(env=environment({"IPYTHONDIR": str(folder)}), cwd=folder)
    try:
        notebook = Notebook(manager)
        first = notebook.run(
            """
            import logging, os, time, polars as pl, polars_spmd as spmd
            engine, rows = spmd.ProcessEngine(2), pl.LazyFrame({"a": range(4)})
            def mapped(function, frame=rows):
                query = frame.select(pl.col("a").map_elements(function, pl.Int64))
                return query.collect(engine=engine)["a"].to_list()
            def pids(): return engine.run(lambda _: os.getpid())
            """
        )
        assert "error" not in first
        yield notebook
        notebook.close()
    finally:
        manager.shutdown_kernel(now=True)


def value_of(notebook, cell):
    shown = notebook.run(cell)
    assert "error" not in shown, shown
    return eval(shown["text/plain"])


def test_a_changed_global_and_a_redefined_function(notebook):
    notebook.run("FACTOR = 2\ndef scale(x): return int(x * FACTOR)")
    assert value_of(notebook, "mapped(scale)") == [0, 2, 4, 6]
    assert value_of(notebook, "FACTOR = 3; mapped(scale)") == [0, 3, 6, 9]
    assert value_of(notebook, "def scale(x): return int(x + FACTOR)\nmapped(scale)") == [3, 4, 5, 6]


def test_prints_and_logs_show_in_the_cell_that_runs_the_query(notebook):
    notebook.run("logging.basicConfig(level=logging.INFO, format='%(message)s', force=True)")
    notebook.run("logging.getLogger('polars_spmd').setLevel('WARNING')")
    shown = notebook.run("_ = mapped(lambda x: print('row', x) or logging.info('log %d', x) or x)")
    assert sorted(shown["stdout"].splitlines()) == [f"row {each}" for each in range(4)]
    assert sorted(shown["stderr"].splitlines()) == [f"log {each}" for each in range(4)]


def test_an_interrupt_stops_the_query_and_spares_the_ranks(notebook):
    before = value_of(notebook, "pids()")
    cell = """
        def slow(x):
            x or print("running")
            time.sleep(0.01)
            return x
        mapped(slow, pl.LazyFrame({"a": range(100_000)}))
    """
    shown = notebook.run(
        cell, lambda text: "running" in text and notebook.manager.interrupt_kernel()
    )
    assert shown["error"].startswith("KeyboardInterrupt")
    assert value_of(notebook, "mapped(lambda x: int(-x)), pids()") == ([0, -1, -2, -3], before)


def test_a_result_of_execute_shows_its_rows(notebook):
    notebook.run("result = rows.select(pl.col('a') + 7770).execute(engine=engine)")
    for cell in ("result", "result.lazy()", "result.lazy().show()"):
        assert "<td>7773</td>" in notebook.run(cell)["text/html"]


def test_a_cell_that_makes_an_engine_runs_twice(notebook):
    cell = "other = spmd.ProcessEngine(1); other.run(lambda _: os.getpid())[0]"
    first = value_of(notebook, cell)
    notebook.run("kept = other")
    second, third = value_of(notebook, cell), value_of(notebook, cell)
    wait_until(lambda: not is_running(second))  # Nothing refers to its engine.
    assert value_of(notebook, "[e.run(lambda _: os.getpid())[0] for e in (kept, other)]") == [
        first,
        third,
    ]
