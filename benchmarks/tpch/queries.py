"""The 22 TPC-H queries with their validation parameters, as a Polars user would write them.

Nothing here knows about ranks. Two things differ from the SQL of the specification:

- Where it leaves ties open (q03, q10, q11, q18), the sort ends with a unique key. Each query then
  has one right answer, even under a limit, and answers can be compared row by row.
- Polars rounds a product or quotient of Decimals to its operands' scale, here to cents. Amounts
  stay Decimal all the same; ratios and thresholds are Float64, as two places are too few for them.
"""

from collections.abc import Callable
from datetime import date

import polars as pl
from polars import col

from benchmarks.tpch.data import Tables

Query = Callable[[Tables], pl.LazyFrame]

QUERIES: dict[str, Query] = {}

REVENUE = col("l_extendedprice") * (1 - col("l_discount"))


def query(build: Query) -> Query:
    QUERIES[build.__name__] = build
    return build


def within(column: str, start: date, end: date) -> pl.Expr:
    """TPC-H's periods include their first day and exclude their last."""
    return col(column).is_between(start, end, closed="left")


def ratio(part: pl.Expr, whole: pl.Expr) -> pl.Expr:
    return part.cast(pl.Float64) / whole.cast(pl.Float64)


def nations_in(t: Tables, region: str) -> pl.LazyFrame:
    return t.nation.join(
        t.region.filter(col("r_name") == region), left_on="n_regionkey", right_on="r_regionkey"
    )


def suppliers_in(t: Tables, nation: str) -> pl.LazyFrame:
    return t.supplier.join(
        t.nation.filter(col("n_name") == nation), left_on="s_nationkey", right_on="n_nationkey"
    )


@query
def q01(t: Tables) -> pl.LazyFrame:
    """Pricing summary report."""
    return (
        t.lineitem.filter(col("l_shipdate") <= date(1998, 9, 2))
        .group_by("l_returnflag", "l_linestatus")
        .agg(
            sum_qty=col("l_quantity").sum(),
            sum_base_price=col("l_extendedprice").sum(),
            sum_disc_price=REVENUE.sum(),
            sum_charge=(REVENUE * (1 + col("l_tax"))).sum(),
            avg_qty=col("l_quantity").mean(),
            avg_price=col("l_extendedprice").mean(),
            avg_disc=col("l_discount").mean(),
            count_order=pl.len(),
        )
        .sort("l_returnflag", "l_linestatus")
    )


@query
def q02(t: Tables) -> pl.LazyFrame:
    """Minimum cost supplier."""
    offers = (
        t.part.filter(col("p_size") == 15, col("p_type").str.ends_with("BRASS"))
        .join(t.partsupp, left_on="p_partkey", right_on="ps_partkey")
        .join(t.supplier, left_on="ps_suppkey", right_on="s_suppkey")
        .join(nations_in(t, "EUROPE"), left_on="s_nationkey", right_on="n_nationkey")
    )
    lowest = offers.group_by("p_partkey").agg(col("ps_supplycost").min())
    return (
        offers.join(lowest, on=["p_partkey", "ps_supplycost"])
        .select(
            "s_acctbal",
            "s_name",
            "n_name",
            "p_partkey",
            "p_mfgr",
            "s_address",
            "s_phone",
            "s_comment",
        )
        .sort("s_acctbal", "n_name", "s_name", "p_partkey", descending=[True, False, False, False])
        .head(100)
    )


@query
def q03(t: Tables) -> pl.LazyFrame:
    """Shipping priority."""
    day = date(1995, 3, 15)
    return (
        t.customer.filter(col("c_mktsegment") == "BUILDING")
        .join(t.orders.filter(col("o_orderdate") < day), left_on="c_custkey", right_on="o_custkey")
        .join(
            t.lineitem.filter(col("l_shipdate") > day), left_on="o_orderkey", right_on="l_orderkey"
        )
        .group_by("o_orderkey", "o_orderdate", "o_shippriority")
        .agg(revenue=REVENUE.sum())
        .select(col("o_orderkey").alias("l_orderkey"), "revenue", "o_orderdate", "o_shippriority")
        .sort("revenue", "o_orderdate", "l_orderkey", descending=[True, False, False])
        .head(10)
    )


@query
def q04(t: Tables) -> pl.LazyFrame:
    """Order priority checking."""
    late = t.lineitem.filter(col("l_commitdate") < col("l_receiptdate"))
    return (
        t.orders.filter(within("o_orderdate", date(1993, 7, 1), date(1993, 10, 1)))
        .join(late, left_on="o_orderkey", right_on="l_orderkey", how="semi")
        .group_by("o_orderpriority")
        .agg(order_count=pl.len())
        .sort("o_orderpriority")
    )


@query
def q05(t: Tables) -> pl.LazyFrame:
    """Local supplier volume."""
    orders = t.orders.filter(within("o_orderdate", date(1994, 1, 1), date(1995, 1, 1)))
    return (
        t.customer.join(nations_in(t, "ASIA"), left_on="c_nationkey", right_on="n_nationkey")
        .join(orders, left_on="c_custkey", right_on="o_custkey")
        .join(t.lineitem, left_on="o_orderkey", right_on="l_orderkey")
        .join(
            t.supplier, left_on=["l_suppkey", "c_nationkey"], right_on=["s_suppkey", "s_nationkey"]
        )
        .group_by("n_name")
        .agg(revenue=REVENUE.sum())
        .sort("revenue", descending=True)
    )


@query
def q06(t: Tables) -> pl.LazyFrame:
    """Forecasting revenue change."""
    return t.lineitem.filter(
        within("l_shipdate", date(1994, 1, 1), date(1995, 1, 1)),
        col("l_discount").is_between(0.05, 0.07),
        col("l_quantity") < 24,
    ).select(revenue=(col("l_extendedprice") * col("l_discount")).sum())


@query
def q07(t: Tables) -> pl.LazyFrame:
    """Volume shipping."""
    nations = t.nation.filter(col("n_name").is_in(["FRANCE", "GERMANY"]))
    suppliers = t.supplier.join(nations, left_on="s_nationkey", right_on="n_nationkey").select(
        "s_suppkey", supp_nation="n_name"
    )
    customers = t.customer.join(nations, left_on="c_nationkey", right_on="n_nationkey").select(
        "c_custkey", cust_nation="n_name"
    )
    return (
        t.lineitem.filter(within("l_shipdate", date(1995, 1, 1), date(1997, 1, 1)))
        .join(suppliers, left_on="l_suppkey", right_on="s_suppkey")
        .join(t.orders, left_on="l_orderkey", right_on="o_orderkey")
        .join(customers, left_on="o_custkey", right_on="c_custkey")
        .filter(col("supp_nation") != col("cust_nation"))
        .group_by("supp_nation", "cust_nation", l_year=col("l_shipdate").dt.year())
        .agg(revenue=REVENUE.sum())
        .sort("supp_nation", "cust_nation", "l_year")
    )


@query
def q08(t: Tables) -> pl.LazyFrame:
    """National market share."""
    orders = t.orders.filter(within("o_orderdate", date(1995, 1, 1), date(1997, 1, 1)))
    american = nations_in(t, "AMERICA").select("n_nationkey")
    from_brazil = pl.when(col("n_name") == "BRAZIL").then(REVENUE).otherwise(0)
    return (
        t.part.filter(col("p_type") == "ECONOMY ANODIZED STEEL")
        .join(t.lineitem, left_on="p_partkey", right_on="l_partkey")
        .join(orders, left_on="l_orderkey", right_on="o_orderkey")
        .join(t.customer, left_on="o_custkey", right_on="c_custkey")
        .join(american, left_on="c_nationkey", right_on="n_nationkey")
        .join(t.supplier, left_on="l_suppkey", right_on="s_suppkey")
        .join(t.nation, left_on="s_nationkey", right_on="n_nationkey")
        .group_by(o_year=col("o_orderdate").dt.year())
        .agg(mkt_share=ratio(from_brazil.sum(), REVENUE.sum()))
        .sort("o_year")
    )


@query
def q09(t: Tables) -> pl.LazyFrame:
    """Product type profit measure."""
    return (
        t.part.filter(col("p_name").str.contains("green"))
        .join(t.partsupp, left_on="p_partkey", right_on="ps_partkey")
        .join(t.supplier, left_on="ps_suppkey", right_on="s_suppkey")
        .join(t.nation, left_on="s_nationkey", right_on="n_nationkey")
        .join(t.lineitem, left_on=["p_partkey", "ps_suppkey"], right_on=["l_partkey", "l_suppkey"])
        .join(t.orders, left_on="l_orderkey", right_on="o_orderkey")
        .group_by(nation="n_name", o_year=col("o_orderdate").dt.year())
        .agg(sum_profit=(REVENUE - col("ps_supplycost") * col("l_quantity")).sum())
        .sort("nation", "o_year", descending=[False, True])
    )


@query
def q10(t: Tables) -> pl.LazyFrame:
    """Returned item reporting."""
    orders = t.orders.filter(within("o_orderdate", date(1993, 10, 1), date(1994, 1, 1)))
    returned = t.lineitem.filter(col("l_returnflag") == "R")
    details = ["c_acctbal", "n_name", "c_address", "c_phone", "c_comment"]
    return (
        t.customer.join(orders, left_on="c_custkey", right_on="o_custkey")
        .join(returned, left_on="o_orderkey", right_on="l_orderkey")
        .join(t.nation, left_on="c_nationkey", right_on="n_nationkey")
        .group_by("c_custkey", "c_name", *details)
        .agg(revenue=REVENUE.sum())
        .select("c_custkey", "c_name", "revenue", *details)
        .sort("revenue", "c_custkey", descending=[True, False])
        .head(20)
    )


@query
def q11(t: Tables) -> pl.LazyFrame:
    """Important stock identification."""
    stock = t.partsupp.join(suppliers_in(t, "GERMANY"), left_on="ps_suppkey", right_on="s_suppkey")
    value = (col("ps_supplycost") * col("ps_availqty")).sum()
    threshold = stock.select(threshold=value.cast(pl.Float64) * (0.0001 / t.scale))
    return (
        stock.group_by("ps_partkey")
        .agg(value=value)
        .join(threshold, how="cross")
        .filter(col("value") > col("threshold"))
        .drop("threshold")
        .sort("value", "ps_partkey", descending=[True, False])
    )


@query
def q12(t: Tables) -> pl.LazyFrame:
    """Shipping modes and order priority."""
    urgent = col("o_orderpriority").is_in(["1-URGENT", "2-HIGH"])
    return (
        t.lineitem.filter(
            col("l_shipmode").is_in(["MAIL", "SHIP"]),
            col("l_commitdate") < col("l_receiptdate"),
            col("l_shipdate") < col("l_commitdate"),
            within("l_receiptdate", date(1994, 1, 1), date(1995, 1, 1)),
        )
        .join(t.orders, left_on="l_orderkey", right_on="o_orderkey")
        .group_by("l_shipmode")
        .agg(high_line_count=urgent.sum(), low_line_count=(~urgent).sum())
        .sort("l_shipmode")
    )


@query
def q13(t: Tables) -> pl.LazyFrame:
    """Customer distribution."""
    orders = t.orders.filter(~col("o_comment").str.contains("special.*requests"))
    return (
        t.customer.join(orders, left_on="c_custkey", right_on="o_custkey", how="left")
        .group_by("c_custkey")
        .agg(c_count=col("o_orderkey").count())
        .group_by("c_count")
        .agg(custdist=pl.len())
        .sort("custdist", "c_count", descending=True)
    )


@query
def q14(t: Tables) -> pl.LazyFrame:
    """Promotion effect."""
    promoted = pl.when(col("p_type").str.starts_with("PROMO")).then(REVENUE).otherwise(0)
    return (
        t.lineitem.filter(within("l_shipdate", date(1995, 9, 1), date(1995, 10, 1)))
        .join(t.part, left_on="l_partkey", right_on="p_partkey")
        .select(promo_revenue=100 * ratio(promoted.sum(), REVENUE.sum()))
    )


@query
def q15(t: Tables) -> pl.LazyFrame:
    """Top supplier."""
    best = (
        t.lineitem.filter(within("l_shipdate", date(1996, 1, 1), date(1996, 4, 1)))
        .group_by("l_suppkey")
        .agg(total_revenue=REVENUE.sum())
        .filter(col("total_revenue") == col("total_revenue").max())
    )
    return (
        t.supplier.join(best, left_on="s_suppkey", right_on="l_suppkey")
        .select("s_suppkey", "s_name", "s_address", "s_phone", "total_revenue")
        .sort("s_suppkey")
    )


@query
def q16(t: Tables) -> pl.LazyFrame:
    """Parts/supplier relationship."""
    criticised = t.supplier.filter(col("s_comment").str.contains("Customer.*Complaints"))
    return (
        t.part.filter(
            col("p_brand") != "Brand#45",
            ~col("p_type").str.starts_with("MEDIUM POLISHED"),
            col("p_size").is_in([49, 14, 23, 45, 19, 3, 36, 9]),
        )
        .join(t.partsupp, left_on="p_partkey", right_on="ps_partkey")
        .join(criticised, left_on="ps_suppkey", right_on="s_suppkey", how="anti")
        .group_by("p_brand", "p_type", "p_size")
        .agg(supplier_cnt=col("ps_suppkey").n_unique())
        .sort("supplier_cnt", "p_brand", "p_type", "p_size", descending=[True, False, False, False])
    )


@query
def q17(t: Tables) -> pl.LazyFrame:
    """Small-quantity-order revenue."""
    parts = t.part.filter(col("p_brand") == "Brand#23", col("p_container") == "MED BOX")
    items = t.lineitem.join(parts, left_on="l_partkey", right_on="p_partkey")
    thresholds = items.group_by("l_partkey").agg(threshold=0.2 * col("l_quantity").mean())
    return (
        items.join(thresholds, on="l_partkey")
        .filter(col("l_quantity") < col("threshold"))
        .select(avg_yearly=col("l_extendedprice").sum().cast(pl.Float64) / 7)
    )


@query
def q18(t: Tables) -> pl.LazyFrame:
    """Large volume customer."""
    large = (
        t.lineitem.group_by("l_orderkey")
        .agg(sum_qty=col("l_quantity").sum())
        .filter(col("sum_qty") > 300)
    )
    orders = t.orders.join(large, left_on="o_orderkey", right_on="l_orderkey")
    return (
        t.customer.join(orders, left_on="c_custkey", right_on="o_custkey")
        .select("c_name", "c_custkey", "o_orderkey", "o_orderdate", "o_totalprice", "sum_qty")
        .sort("o_totalprice", "o_orderdate", "o_orderkey", descending=[True, False, False])
        .head(100)
    )


@query
def q19(t: Tables) -> pl.LazyFrame:
    """Discounted revenue."""

    def matches(brand: str, containers: list[str], quantity: int, size: int) -> pl.Expr:
        return (
            (col("p_brand") == brand)
            & col("p_container").is_in(containers)
            & col("l_quantity").is_between(quantity, quantity + 10)
            & col("p_size").is_between(1, size)
        )

    return (
        t.lineitem.filter(
            col("l_shipmode").is_in(["AIR", "AIR REG"]),
            col("l_shipinstruct") == "DELIVER IN PERSON",
        )
        .join(t.part, left_on="l_partkey", right_on="p_partkey")
        .filter(
            matches("Brand#12", ["SM CASE", "SM BOX", "SM PACK", "SM PKG"], 1, 5)
            | matches("Brand#23", ["MED BAG", "MED BOX", "MED PKG", "MED PACK"], 10, 10)
            | matches("Brand#34", ["LG CASE", "LG BOX", "LG PACK", "LG PKG"], 20, 15)
        )
        .select(revenue=REVENUE.sum())
    )


@query
def q20(t: Tables) -> pl.LazyFrame:
    """Potential part promotion."""
    forest = t.part.filter(col("p_name").str.starts_with("forest"))
    shipped = (
        t.lineitem.filter(within("l_shipdate", date(1994, 1, 1), date(1995, 1, 1)))
        .group_by("l_partkey", "l_suppkey")
        .agg(shipped=col("l_quantity").sum())
    )
    excess = (
        t.partsupp.join(forest, left_on="ps_partkey", right_on="p_partkey", how="semi")
        .join(shipped, left_on=["ps_partkey", "ps_suppkey"], right_on=["l_partkey", "l_suppkey"])
        .filter(col("ps_availqty") > 0.5 * col("shipped"))
    )
    return (
        suppliers_in(t, "CANADA")
        .join(excess, left_on="s_suppkey", right_on="ps_suppkey", how="semi")
        .select("s_name", "s_address")
        .sort("s_name")
    )


@query
def q21(t: Tables) -> pl.LazyFrame:
    """Suppliers who kept orders waiting."""
    late = t.lineitem.filter(col("l_receiptdate") > col("l_commitdate"))
    suppliers = col("l_suppkey").n_unique().alias("suppliers")
    shared = t.lineitem.group_by("l_orderkey").agg(suppliers).filter(col("suppliers") > 1)
    one_late = late.group_by("l_orderkey").agg(suppliers).filter(col("suppliers") == 1)
    finished = t.orders.filter(col("o_orderstatus") == "F")
    return (
        late.join(suppliers_in(t, "SAUDI ARABIA"), left_on="l_suppkey", right_on="s_suppkey")
        .join(finished, left_on="l_orderkey", right_on="o_orderkey")
        .join(shared, on="l_orderkey", how="semi")
        .join(one_late, on="l_orderkey", how="semi")
        .group_by("s_name")
        .agg(numwait=pl.len())
        .sort("numwait", "s_name", descending=[True, False])
        .head(100)
    )


@query
def q22(t: Tables) -> pl.LazyFrame:
    """Global sales opportunity."""
    customers = t.customer.with_columns(cntrycode=col("c_phone").str.slice(0, 2)).filter(
        col("cntrycode").is_in(["13", "31", "23", "29", "30", "18", "17"])
    )
    average = customers.filter(col("c_acctbal") > 0).select(average=col("c_acctbal").mean())
    return (
        customers.join(average, how="cross")
        .filter(col("c_acctbal") > col("average"))
        .join(t.orders, left_on="c_custkey", right_on="o_custkey", how="anti")
        .group_by("cntrycode")
        .agg(numcust=pl.len(), totacctbal=col("c_acctbal").sum())
        .sort("cntrycode")
    )
