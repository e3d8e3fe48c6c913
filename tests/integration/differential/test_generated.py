"""The same few hundred queries on every run."""

import pytest

from tests.integration.differential import paths
from tests.integration.differential.report import Report
from tests.integration.differential.trial import FILES_EVERY, run_trial

pytestmark = pytest.mark.filterwarnings("ignore")  # Polars comments on many of the odd queries.


def passing(seed, numbers):
    report = Report()
    for number in numbers:
        report.add(run_trial(seed, number))
    if report.failures:
        pytest.fail("\n".join([str(report), *report.failures]), pytrace=False)
    # A generator that has decayed would pass without showing anything.
    assert report.with_rows > 0.8 * report.compared
    assert len(report.disputed) < 0.1 * report.compared
    return report


@pytest.mark.parametrize("seed", range(2))
def test_generated_queries_give_the_answer_of_plain_polars(seed):
    report = passing(seed, [number for number in range(12) if (number + 1) % FILES_EVERY])

    assert report.compared == 100
    assert 40 < report.in_order < 90
    assert report.fell_back < report.with_literals


def test_generated_queries_over_files_give_the_answer_of_plain_polars():
    report = passing(0, range(FILES_EVERY - 1, 12 * FILES_EVERY, FILES_EVERY))

    assert report.over_files == 120
    assert {paths.BY_RANGE, paths.STATISTICS, paths.HIVE, paths.KEY_FILTER} <= set(report.paths)
