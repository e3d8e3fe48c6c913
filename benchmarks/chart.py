"""Draw the times that a comparison has written with --save, as ratios to plain Polars'."""

import argparse
from pathlib import Path

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

NAMES = {
    "spmd": "polars-spmd on MPI",
    "ray": "polars-spmd on Ray",
    "duckdb": "DuckDB (one process)",
    "daft": "Daft on Ray",
    "bodo": "Bodo",
}
OURS, THEIRS = "#0b69c7", "#9aa4ae"


def ratios_by_side(times: pl.DataFrame) -> pl.DataFrame:
    """Fastest first. A side has no time for a query that it got wrong."""
    plain = times.filter(side="plain").select("query", plain="seconds")
    ratio = pl.col("seconds") / pl.col("plain")
    others = times.filter(pl.col("side") != "plain").join(plain, on="query")
    return others.group_by("side").agg(ratios=ratio, mean=ratio.log().mean().exp()).sort("mean")


def draw(times: pl.DataFrame, title: str) -> Figure:
    sides, queries = ratios_by_side(times), times["query"].n_unique()
    figure = Figure(figsize=(7.5, 1.3 + 0.45 * len(sides)), layout="constrained")
    axes = figure.subplots()
    labels = []
    for row, (side, ratios, mean) in enumerate(sides.iter_rows()):
        color = OURS if side in ("spmd", "ray") else THEIRS
        axes.scatter(ratios, [row] * len(ratios), s=22, color=color, alpha=0.55, linewidths=0)
        axes.scatter(mean, row, marker="|", s=330, color="black", linewidths=2.5)
        axes.text(1.02, row, f"{mean:.2f}", va="center", transform=axes.get_yaxis_transform())
        missing = f"\n{len(ratios)} of {queries} queries" if len(ratios) < queries else ""
        labels.append(NAMES.get(side, side) + missing)
    axes.axvline(1, color="black", linewidth=0.7, linestyle=":")
    axes.set(xscale="log", ylim=(len(sides) - 0.5, -0.5))
    low, high = axes.get_xlim()
    ticks = [tick for tick in (0.2, 0.5, 1, 2, 5, 10, 20, 50, 100) if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(sides)), labels)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel("Time over plain Polars', lower is better. Dots: queries. Bar: geometric mean.")
    axes.set_title(title, loc="left")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("times", type=Path, help="the file that --save wrote")
    parser.add_argument("picture", type=Path, help="such as chart.svg or chart.png")
    parser.add_argument("--title", default="")
    options = parser.parse_args()
    draw(pl.read_csv(options.times), options.title).savefig(options.picture, dpi=160)


if __name__ == "__main__":
    main()
