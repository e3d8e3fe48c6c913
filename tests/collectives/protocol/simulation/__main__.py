"""Run one seed and print its events, or a range of seeds quietly."""

import argparse
import time

from tests.collectives.protocol.simulation.run import simulate

parser = argparse.ArgumentParser(
    prog="python -m tests.collectives.protocol.simulation", description=__doc__
)
parser.add_argument("seed", type=int, help="the seed, or the first of the range")
parser.add_argument("--count", type=int, default=1, help="how many seeds to run")
arguments = parser.parse_args()

started = time.perf_counter()
for seed in range(arguments.seed, arguments.seed + arguments.count):
    simulate(seed, trace=print if arguments.count == 1 else None)
print(f"{arguments.count} seeds passed in {time.perf_counter() - started:.0f} s")
