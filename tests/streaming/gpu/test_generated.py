"""The same generated queries on every run. `python -m tests.streaming.gpu.generated` runs more."""

import pytest

from tests.streaming.gpu.generated import run_trials


@pytest.mark.filterwarnings("ignore")  # Polars comments on many of the odd queries.
def test_no_fragment_is_refused_where_the_whole_query_is_accepted(gpus, monkeypatch):
    tally = run_trials(15, 0, monkeypatch)

    assert not tally.wrong
    assert not tally.undocumented
    assert tally.counts["  on the GPU"] >= 10
