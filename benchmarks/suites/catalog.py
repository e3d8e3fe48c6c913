"""The suites by name."""

from benchmarks.suites import clicks, features, groups_and_joins, large_results, modelling, tpcds

SUITES = {
    module.SUITE.name: module.SUITE
    for module in (tpcds, groups_and_joins, clicks, features, large_results, modelling)
}
