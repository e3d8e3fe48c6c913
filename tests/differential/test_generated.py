"""The same few hundred queries on every run."""

import pytest

from tests.differential.trial import Report, run_trials


@pytest.mark.filterwarnings("ignore")  # Polars comments on many of the odd queries.
@pytest.mark.parametrize("seed", range(3))
def test_generated_queries_give_the_answer_of_plain_polars(seed):
    report = Report()
    run_trials(report, queries=100, run_seed=seed)

    if report.failures:
        pytest.fail("\n".join([str(report), *report.failures]), pytrace=False)
    # A generator that has decayed would pass without showing anything.
    assert report.compared >= 100
    assert report.with_rows > 0.8 * report.compared
    assert 0.4 * report.compared < report.in_order < 0.9 * report.compared
    assert len(report.disputed) < 0.1 * report.compared
