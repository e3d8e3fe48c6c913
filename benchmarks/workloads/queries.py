"""Four workloads as a Polars user would write them, each with other ways to ask the same.

`sort_string` is a variant of `sort`, and so on. Unlike TPC-H's, it need not have the same answer.
"""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl
from polars import col

from benchmarks.workloads.data import Tables

Query = Callable[[Tables], pl.LazyFrame]


@dataclass(frozen=True)
class Workload:
    build: Query
    # The columns whose values come in an order that Polars promises.
    ordered: tuple[str, ...]


WORKLOADS: dict[str, Workload] = {}
ORIGINALS = ("groups", "sort", "window", "asof")


def workload(*ordered: str) -> Callable[[Query], Query]:
    def register(build: Query) -> Query:
        WORKLOADS[build.__name__] = Workload(build, ordered)
        return build

    return register


@workload()
def groups(t: Tables) -> pl.LazyFrame:
    """One group for every four rows."""
    return t.sales.group_by("customer").agg(
        purchases=pl.len(),
        spent=col("amount").sum(),
        mean_quantity=col("quantity").mean(),
        last_seen=col("time").max(),
    )


@workload()
def groups_two_keys(t: Tables) -> pl.LazyFrame:
    """A string and a computed key, with one group for about every two rows."""
    return t.sales.group_by("product", day=col("time").dt.ordinal_day() // 3).agg(
        col("quantity", "amount").sum()
    )


@workload()
def groups_sql(t: Tables) -> pl.LazyFrame:
    return t.sales.sql(
        """
        SELECT customer, COUNT(*) AS purchases, SUM(amount) AS spent,
               AVG(quantity) AS mean_quantity, MAX(time) AS last_seen
        FROM self GROUP BY customer
        """
    )


@workload("time")
def sort(t: Tables) -> pl.LazyFrame:
    return t.sales.sort("time")


@workload("customer", "amount")
def sort_two_keys(t: Tables) -> pl.LazyFrame:
    return t.sales.sort("customer", "amount", descending=[False, True])


@workload("product", "time")
def sort_string(t: Tables) -> pl.LazyFrame:
    """Stable, so the order of ties counts too."""
    return t.sales.sort("product", maintain_order=True)


@workload("time")
def window(t: Tables) -> pl.LazyFrame:
    return t.sales.with_columns(share=col("amount") / col("amount").sum().over("customer"))


@workload("time")
def window_running(t: Tables) -> pl.LazyFrame:
    return t.sales.with_columns(so_far=col("amount").cum_sum().over("customer", order_by="time"))


@workload("time")
def window_rank(t: Tables) -> pl.LazyFrame:
    """Each product's largest sales."""
    return t.sales.filter(col("amount").rank("min", descending=True).over("product") <= 10)


@workload("time")
def asof(t: Tables) -> pl.LazyFrame:
    # Polars cannot check the order within groups, and would warn about that.
    return t.trades.join_asof(t.quotes, on="time", by="symbol", check_sortedness=False)


@workload("time")
def asof_nearest(t: Tables) -> pl.LazyFrame:
    return t.trades.join_asof(
        t.quotes, on="time", by="symbol", strategy="nearest", tolerance="1h", check_sortedness=False
    )


@workload()
def asof_totals(t: Tables) -> pl.LazyFrame:
    """The join's order is not observed."""
    slippage = (col("price") - (col("bid") + col("ask")) / 2) * col("shares")
    return asof(t).group_by("symbol").agg(slippage=slippage.sum())
