"""Prints the results of a comparison."""

import statistics
import textwrap
from collections.abc import Mapping, Sequence

from benchmarks.harness.comparison import Contender
from benchmarks.harness.results import Result
from benchmarks.sides import SIDES
from benchmarks.tables import mebibytes, print_table

Results = Mapping[str, Result]


def print_report(
    title: str, results: Results, contenders: Sequence[Contender], *, check_only: bool
) -> None:
    for name, result in results.items():
        for side, problem in result.problems.items():
            print(f"\n{name} on {side}: {problem.kind}\n{textwrap.indent(problem.detail, '    ')}")

    print(f"\n{title}")
    if not check_only:
        _print_contenders(results, contenders)
        peers = [each.name for each in contenders if each.name not in SIDES]
        _print_measurements(results, peers)
        _print_means(results, peers)
    print()
    for contender in contenders[1:]:
        missing = [name for name, each in results.items() if contender.name not in each.measured]
        right = f"{len(results) - len(missing)} of {len(results)} answers equal plain Polars'."
        print(f"{contender.name}: {right}", *(["Not:", *missing] if missing else []))


def _print_contenders(results: Results, contenders: Sequence[Contender]) -> None:
    for each in contenders:
        runs = [r.measured[each.name] for r in results.values() if each.name in r.measured]
        threads = f" x {runs[0].threads} thread(s)" if runs else ""
        print(f"{each.name + ':':<8}{each.description}{threads}, best of {each.rounds} round(s)")
        for note in each.notes:
            print(" " * 8 + note)
    print("heap: peak anonymous RSS, sampled from outside, of all of a side's processes together")
    print("rank: that of the largest rank; sent: between all ranks\n")


def _print_measurements(results: Results, peers: Sequence[str]) -> None:
    header = ["query", "plain, s", "spmd, s", "ratio", *(f"{peer}, s" for peer in peers)]
    header += ["heap, MiB: plain", "spmd", "rank", *peers, "sent, MiB"]
    rows = []
    for name, result in results.items():
        plain, spmd = (result.measured.get(side) for side in SIDES)
        rows.append(
            [
                name,
                *(_seconds(result, side) for side in SIDES),
                f"{spmd.seconds / plain.seconds:.2f}" if plain and spmd else "-",
                *(_seconds(result, peer) for peer in peers),
                *(_heap(result, side) for side in SIDES),
                mebibytes(spmd.largest_heap) if spmd else "-",
                *(_heap(result, peer) for peer in peers),
                mebibytes(spmd.bytes_sent, places=1) if spmd else "-",
            ]
        )
    print_table(header, rows)


def _seconds(result: Result, side: str) -> str:
    if side in result.problems:
        return result.problems[side].kind
    return f"{result.measured[side].seconds:.3f}" if side in result.measured else "-"


def _heap(result: Result, side: str) -> str:
    return mebibytes(result.measured[side].heap) if side in result.measured else "-"


def _print_means(results: Results, peers: Sequence[str]) -> None:
    print()
    pairs = [("spmd", "plain"), *((peer, side) for peer in peers for side in SIDES)]
    for side, base in pairs:
        ratios = {
            name: result.measured[side].seconds / result.measured[base].seconds
            for name, result in results.items()
            if side in result.measured and base in result.measured
        }
        if ratios:
            worst = max(ratios, key=ratios.__getitem__)
            mean = statistics.geometric_mean(ratios.values())
            print(
                f"{side} / {base}: geometric mean {mean:.2f} over {len(ratios)} queries, "
                f"worst {ratios[worst]:.2f} ({worst})"
            )
