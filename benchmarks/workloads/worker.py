"""The program that the benchmark launches: saves a digest of each rank's share of each result."""

from pathlib import Path

from benchmarks.digests import digest
from benchmarks.harness.outcomes import Answer
from benchmarks.harness.serving import serve, worker_options
from benchmarks.sides import open_runner
from benchmarks.workloads.data import scan
from benchmarks.workloads.queries import WORKLOADS


def main() -> None:
    options = worker_options()
    with open_runner(options.side, options.memory_limit, gpu=options.gpu) as runner:

        def run(name: str, folder: Path) -> Answer:
            query = WORKLOADS[name]
            share, cost = runner.measured(lambda: runner.collect_local(query.build(scan(folder))))
            runner.barrier()  # Checking must not take a core from a rank that is still timed.
            return Answer(digest(share, query.ordered), cost)

        serve(options, run, runner.rank, runner.barrier)


if __name__ == "__main__":
    main()
