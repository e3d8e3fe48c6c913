import threading

import polars as pl

from polars_spmd.collectives.api.communicator import endpoint_of

AWKWARD = 'say "hi" \\N \\l <b>&amp;</b> {0} %s é中\x1b[2J\nend'
# As it is shown: on one line, and with nothing that a terminal would obey.
AWKWARD_SHOWN = 'say "hi" \\N \\l <b>&amp;</b> {0} %s é中\\x1b[2J\\nend'
SECRET_URL = "https://me:hunter2@example.invalid/t?token=hunter2"


def awkward_query():
    frame = pl.LazyFrame({AWKWARD: range(9), "url": "x"})
    return frame.filter(pl.col("url") != SECRET_URL).group_by(AWKWARD).len()


def last_query(profiles):
    return profiles.filter(pl.col("query") == pl.col("query").last())


def steps_of(profiles, kind, text=""):
    """The rows, one for each rank, of the steps of a kind whose description has the text."""
    return profiles.filter(pl.col("description").str.contains(text, literal=True), step=kind)


def freeze_progress_thread(engine):
    """Until the returned event is set."""
    is_frozen, thaw = threading.Event(), threading.Event()
    endpoint_of(engine.comm).progress.post(lambda: (is_frozen.set(), thaw.wait(30)))
    assert is_frozen.wait(30)
    return thaw
