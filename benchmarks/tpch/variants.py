"""Other ways to write the TPC-H queries, so that the engine is not fitted to one spelling.

`q04_unique` has the answer of `q04`, and so on.
"""

from dataclasses import replace
from datetime import date

import polars as pl
from polars import col

from benchmarks.tpch import queries
from benchmarks.tpch.data import TABLE_NAMES, Tables
from benchmarks.tpch.queries import REVENUE, Query, nations_in, ratio, suppliers_in, within

VARIANTS: dict[str, Query] = {}

# These do not round each product to cents (SQL: from Polars 2 on). Their amounts have another dtype
# than the original's, and differ from them by that rounding.
UNROUNDED = frozenset({"q01_float", "q05_float", "q06_sql", "q10_sql"})


def variant(build: Query) -> Query:
    VARIANTS[build.__name__] = build
    return build


def _with_floats(t: Tables) -> Tables:
    as_floats = pl.selectors.decimal().cast(pl.Float64)
    return replace(t, **{name: getattr(t, name).with_columns(as_floats) for name in TABLE_NAMES})


@variant
def q01_float(t: Tables) -> pl.LazyFrame:
    return queries.q01(_with_floats(t))


@variant
def q02_over(t: Tables) -> pl.LazyFrame:
    columns = ["s_acctbal", "s_name", "n_name", "p_partkey", "p_mfgr"]
    return (
        t.part.filter(col("p_size") == 15, col("p_type").str.ends_with("BRASS"))
        .join(t.partsupp, left_on="p_partkey", right_on="ps_partkey")
        .join(t.supplier, left_on="ps_suppkey", right_on="s_suppkey")
        .join(nations_in(t, "EUROPE"), left_on="s_nationkey", right_on="n_nationkey")
        .filter(col("ps_supplycost") == col("ps_supplycost").min().over("p_partkey"))
        .sort("s_acctbal", "n_name", "s_name", "p_partkey", descending=[True, False, False, False])
        .head(100)
        .select(*columns, "s_address", "s_phone", "s_comment")
    )


@variant
def q03_top_k(t: Tables) -> pl.LazyFrame:
    day = date(1995, 3, 15)
    keys = ["revenue", "o_orderdate", "l_orderkey"]
    building = t.customer.filter(col("c_mktsegment") == "BUILDING")
    orders = t.orders.filter(col("o_orderdate") < day).join(
        building, left_on="o_custkey", right_on="c_custkey", how="semi"
    )
    return (
        t.lineitem.filter(col("l_shipdate") > day)
        .join(orders, left_on="l_orderkey", right_on="o_orderkey")
        .group_by("l_orderkey")
        .agg(REVENUE.sum().alias("revenue"), col("o_orderdate", "o_shippriority").first())
        .top_k(10, by=keys, reverse=[False, True, True])
        .sort(keys, descending=[True, False, False])
    )


@variant
def q03_late_filters(t: Tables) -> pl.LazyFrame:
    day = date(1995, 3, 15)
    return (
        t.lineitem.join(t.orders, left_on="l_orderkey", right_on="o_orderkey")
        .join(t.customer, left_on="o_custkey", right_on="c_custkey")
        .filter(
            col("c_mktsegment") == "BUILDING", col("o_orderdate") < day, col("l_shipdate") > day
        )
        .group_by("l_orderkey", "o_orderdate", "o_shippriority")
        .agg(revenue=REVENUE.sum())
        .select("l_orderkey", "revenue", "o_orderdate", "o_shippriority")
        .sort("revenue", "o_orderdate", "l_orderkey", descending=[True, False, False])
        .head(10)
    )


@variant
def q04_unique(t: Tables) -> pl.LazyFrame:
    return (
        t.orders.filter(within("o_orderdate", date(1993, 7, 1), date(1993, 10, 1)))
        .join(t.lineitem, left_on="o_orderkey", right_on="l_orderkey")
        .filter(col("l_commitdate") < col("l_receiptdate"))
        .unique("o_orderkey")
        .group_by("o_orderpriority")
        .len("order_count")
        .sort("o_orderpriority")
    )


@variant
def q04_n_unique(t: Tables) -> pl.LazyFrame:
    orders = t.orders.filter(within("o_orderdate", date(1993, 7, 1), date(1993, 10, 1)))
    return (
        t.lineitem.filter(col("l_commitdate") < col("l_receiptdate"))
        .join(orders, left_on="l_orderkey", right_on="o_orderkey")
        .group_by("o_orderpriority")
        .agg(order_count=col("l_orderkey").n_unique())
        .sort("o_orderpriority")
    )


@variant
def q05_float(t: Tables) -> pl.LazyFrame:
    return queries.q05(_with_floats(t))


@variant
def q05_late_filters(t: Tables) -> pl.LazyFrame:
    return (
        t.customer.join(t.orders, left_on="c_custkey", right_on="o_custkey")
        .join(t.lineitem, left_on="o_orderkey", right_on="l_orderkey")
        .join(t.supplier, left_on="l_suppkey", right_on="s_suppkey")
        .join(t.nation, left_on="s_nationkey", right_on="n_nationkey")
        .join(t.region, left_on="n_regionkey", right_on="r_regionkey")
        .filter(
            col("c_nationkey") == col("s_nationkey"),
            col("r_name") == "ASIA",
            within("o_orderdate", date(1994, 1, 1), date(1995, 1, 1)),
        )
        .group_by("n_name")
        .agg(revenue=REVENUE.sum())
        .sort("revenue", descending=True)
    )


@variant
def q06_sql(t: Tables) -> pl.LazyFrame:
    return pl.SQLContext(lineitem=t.lineitem).execute(
        """
        SELECT SUM(l_extendedprice * l_discount) AS revenue
        FROM lineitem
        WHERE l_shipdate >= DATE('1994-01-01') AND l_shipdate < DATE('1995-01-01')
          AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24
        """
    )


@variant
def q07_concat(t: Tables) -> pl.LazyFrame:
    items = t.lineitem.filter(within("l_shipdate", date(1995, 1, 1), date(1997, 1, 1)))

    def shipments(origin: str, destination: str) -> pl.LazyFrame:
        nation = t.nation.filter(col("n_name") == destination)
        customers = t.customer.join(nation, left_on="c_nationkey", right_on="n_nationkey")
        return (
            items.join(suppliers_in(t, origin), left_on="l_suppkey", right_on="s_suppkey")
            .join(t.orders, left_on="l_orderkey", right_on="o_orderkey")
            .join(customers, left_on="o_custkey", right_on="c_custkey")
            .select(
                supp_nation="n_name",
                cust_nation="n_name_right",
                l_year=col("l_shipdate").dt.year(),
                revenue=REVENUE,
            )
        )

    return (
        pl.concat([shipments("FRANCE", "GERMANY"), shipments("GERMANY", "FRANCE")])
        .group_by("supp_nation", "cust_nation", "l_year")
        .sum()
        .sort("supp_nation", "cust_nation", "l_year")
    )


@variant
def q08_join_order(t: Tables) -> pl.LazyFrame:
    """From the region down to the parts, so that the most selective join comes late."""
    orders = t.orders.filter(within("o_orderdate", date(1995, 1, 1), date(1997, 1, 1)))
    parts = t.part.filter(col("p_type") == "ECONOMY ANODIZED STEEL")
    suppliers = t.nation.join(t.supplier, left_on="n_nationkey", right_on="s_nationkey").select(
        "s_suppkey", origin="n_name"
    )
    return (
        nations_in(t, "AMERICA")
        .join(t.customer, left_on="n_nationkey", right_on="c_nationkey")
        .join(orders, left_on="c_custkey", right_on="o_custkey")
        .join(t.lineitem, left_on="o_orderkey", right_on="l_orderkey")
        .join(suppliers, left_on="l_suppkey", right_on="s_suppkey")
        .join(parts, left_on="l_partkey", right_on="p_partkey")
        .group_by(o_year=col("o_orderdate").dt.year())
        .agg(mkt_share=ratio(REVENUE.filter(col("origin") == "BRAZIL").sum(), REVENUE.sum()))
        .sort("o_year")
    )


@variant
def q09_join_order(t: Tables) -> pl.LazyFrame:
    """The largest tables first."""
    green = t.part.filter(col("p_name").str.contains("green"))
    return (
        t.lineitem.join(t.orders, left_on="l_orderkey", right_on="o_orderkey")
        .join(t.partsupp, left_on=["l_partkey", "l_suppkey"], right_on=["ps_partkey", "ps_suppkey"])
        .join(green, left_on="l_partkey", right_on="p_partkey")
        .join(t.supplier, left_on="l_suppkey", right_on="s_suppkey")
        .join(t.nation, left_on="s_nationkey", right_on="n_nationkey")
        .group_by(nation="n_name", o_year=col("o_orderdate").dt.year())
        .agg(sum_profit=(REVENUE - col("ps_supplycost") * col("l_quantity")).sum())
        .sort("nation", "o_year", descending=[False, True])
    )


@variant
def q10_sql(t: Tables) -> pl.LazyFrame:
    tables = pl.SQLContext({name: getattr(t, name) for name in TABLE_NAMES})
    return tables.execute(
        """
        SELECT c_custkey, c_name, SUM(l_extendedprice * (1 - l_discount)) AS revenue,
               c_acctbal, n_name, c_address, c_phone, c_comment
        FROM customer
        JOIN orders ON customer.c_custkey = orders.o_custkey
        JOIN lineitem ON orders.o_orderkey = lineitem.l_orderkey
        JOIN nation ON customer.c_nationkey = nation.n_nationkey
        WHERE o_orderdate >= DATE('1993-10-01') AND o_orderdate < DATE('1994-01-01')
          AND l_returnflag = 'R'
        GROUP BY c_custkey, c_name, c_acctbal, n_name, c_address, c_phone, c_comment
        ORDER BY revenue DESC, c_custkey
        LIMIT 20
        """
    )


@variant
def q11_sum_in_filter(t: Tables) -> pl.LazyFrame:
    return (
        suppliers_in(t, "GERMANY")
        .join(t.partsupp, left_on="s_suppkey", right_on="ps_suppkey")
        .group_by("ps_partkey")
        .agg(value=(col("ps_supplycost") * col("ps_availqty")).sum())
        .filter(ratio(col("value"), col("value").sum()) > 0.0001 / t.scale)
        .sort("value", "ps_partkey", descending=[True, False])
    )


@variant
def q12_join_where(t: Tables) -> pl.LazyFrame:
    urgent = col("o_orderpriority").is_in(["1-URGENT", "2-HIGH"])
    return (
        t.orders.join_where(
            t.lineitem,
            col("o_orderkey") == col("l_orderkey"),
            col("l_commitdate") < col("l_receiptdate"),
            col("l_shipdate") < col("l_commitdate"),
        )
        .filter(col("l_shipmode").is_in(["MAIL", "SHIP"]), col("l_receiptdate").dt.year() == 1994)
        .group_by("l_shipmode")
        .agg(high_line_count=urgent.sum(), low_line_count=(~urgent).sum())
        .sort("l_shipmode")
    )


@variant
def q13_anti_join_concat(t: Tables) -> pl.LazyFrame:
    orders = t.orders.filter(~col("o_comment").str.contains("special.*requests"))
    with_orders = orders.group_by(c_custkey="o_custkey").len("c_count")
    without_orders = t.customer.join(
        orders, left_on="c_custkey", right_on="o_custkey", how="anti"
    ).select("c_custkey", c_count=pl.lit(0, pl.get_index_type()))
    return (
        pl.concat([with_orders, without_orders])
        .group_by("c_count")
        .len("custdist")
        .sort("custdist", "c_count", descending=True)
    )


@variant
def q15_cross_join(t: Tables) -> pl.LazyFrame:
    revenues = (
        t.lineitem.filter(within("l_shipdate", date(1996, 1, 1), date(1996, 4, 1)))
        .group_by("l_suppkey")
        .agg(total_revenue=REVENUE.sum())
    )
    return (
        t.supplier.join(revenues, left_on="s_suppkey", right_on="l_suppkey")
        .join(revenues.select(highest=col("total_revenue").max()), how="cross")
        .filter(col("total_revenue") == col("highest"))
        .select("s_suppkey", "s_name", "s_address", "s_phone", "total_revenue")
        .sort("s_suppkey")
    )


@variant
def q16_is_in_list(t: Tables) -> pl.LazyFrame:
    """Each rank runs the small query by itself, with plain Polars."""
    criticised = t.supplier.filter(col("s_comment").str.contains("Customer.*Complaints"))
    excluded = criticised.select("s_suppkey").collect().to_series().to_list()
    keys = ["p_brand", "p_type", "p_size"]
    return (
        t.partsupp.join(t.part, left_on="ps_partkey", right_on="p_partkey")
        .filter(
            ~col("ps_suppkey").is_in(excluded),
            col("p_brand") != "Brand#45",
            ~col("p_type").str.starts_with("MEDIUM POLISHED"),
            col("p_size").is_in([49, 14, 23, 45, 19, 3, 36, 9]),
        )
        .select(*keys, "ps_suppkey")
        .unique()
        .group_by(keys)
        .len("supplier_cnt")
        .sort("supplier_cnt", *keys, descending=[True, False, False, False])
    )


@variant
def q17_over(t: Tables) -> pl.LazyFrame:
    parts = t.part.filter(col("p_brand") == "Brand#23", col("p_container") == "MED BOX")
    return (
        t.lineitem.join(parts, left_on="l_partkey", right_on="p_partkey", how="semi")
        .filter(col("l_quantity") < 0.2 * col("l_quantity").mean().over("l_partkey"))
        .select(avg_yearly=col("l_extendedprice").sum().cast(pl.Float64) / 7)
    )


@variant
def q18_semi_join(t: Tables) -> pl.LazyFrame:
    """As the specification has it: find the large orders, then add up their items again."""
    large = (
        t.lineitem.group_by("l_orderkey")
        .agg(col("l_quantity").sum())
        .filter(col("l_quantity") > 300)
    )
    return (
        t.customer.join(t.orders, left_on="c_custkey", right_on="o_custkey")
        .join(large, left_on="o_orderkey", right_on="l_orderkey", how="semi")
        .join(t.lineitem, left_on="o_orderkey", right_on="l_orderkey")
        .group_by("c_name", "c_custkey", "o_orderkey", "o_orderdate", "o_totalprice")
        .agg(sum_qty=col("l_quantity").sum())
        .sort("o_totalprice", "o_orderdate", "o_orderkey", descending=[True, False, False])
        .head(100)
    )


@variant
def q20_is_in_column(t: Tables) -> pl.LazyFrame:
    """Each rank runs the small query by itself, with plain Polars."""
    forest = t.part.filter(col("p_name").str.starts_with("forest")).select("p_partkey").collect()
    shipped = (
        t.lineitem.filter(
            col("l_partkey").is_in(forest["p_partkey"].implode()),
            within("l_shipdate", date(1994, 1, 1), date(1995, 1, 1)),
        )
        .group_by(ps_partkey="l_partkey", ps_suppkey="l_suppkey")
        .agg(shipped=col("l_quantity").sum())
    )
    return (
        t.partsupp.join(shipped, on=["ps_partkey", "ps_suppkey"])
        .filter(col("ps_availqty") > 0.5 * col("shipped"))
        .select(s_suppkey="ps_suppkey")
        .unique()
        .join(suppliers_in(t, "CANADA"), on="s_suppkey")
        .select("s_name", "s_address")
        .sort("s_name")
    )


@variant
def q21_join_where(t: Tables) -> pl.LazyFrame:
    """As the specification has it: another supplier exists, and no other late one does."""
    is_late = col("l_receiptdate") > col("l_commitdate")
    item_key = ["l_orderkey", "l_linenumber"]
    finished = t.orders.filter(col("o_orderstatus") == "F")
    suspects = (
        t.lineitem.filter(is_late)
        .join(suppliers_in(t, "SAUDI ARABIA"), left_on="l_suppkey", right_on="s_suppkey")
        .join(finished, left_on="l_orderkey", right_on="o_orderkey", how="semi")
        .select(*item_key, "l_suppkey", "s_name")
    )
    others = suspects.join_where(
        t.lineitem.select(other_order="l_orderkey", other_supplier="l_suppkey", other_late=is_late),
        col("l_orderkey") == col("other_order"),
        col("l_suppkey") != col("other_supplier"),
    )
    return (
        suspects.join(others, on=item_key, how="semi")
        .join(others.filter("other_late"), on=item_key, how="anti")
        .group_by("s_name")
        .len("numwait")
        .sort("numwait", "s_name", descending=[True, False])
        .head(100)
    )


@variant
def q22_left_join(t: Tables) -> pl.LazyFrame:
    balance = col("c_acctbal")
    buyers = t.orders.select("o_custkey").unique()
    return (
        t.customer.with_columns(cntrycode=col("c_phone").str.head(2))
        .filter(col("cntrycode").is_in(["13", "31", "23", "29", "30", "18", "17"]))
        .filter(balance > balance.filter(balance > 0).mean())
        .join(buyers, left_on="c_custkey", right_on="o_custkey", how="left", coalesce=False)
        .filter(col("o_custkey").is_null())
        .group_by("cntrycode")
        .agg(numcust=pl.len(), totacctbal=balance.sum())
        .sort("cntrycode")
    )


QUERIES_AND_VARIANTS = queries.QUERIES | VARIANTS
