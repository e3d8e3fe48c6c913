"""The 22 queries in Daft's DataFrame API, with the joins and ties of `benchmarks.tpch.queries`."""

from datetime import date

from daft import DataFrame, Expression, col
from daft.functions import when

from benchmarks.peers import tables

Tables = tables.Tables[DataFrame]

NET = col("l_extendedprice") * (1 - col("l_discount"))
REVENUE = NET.sum().alias("revenue")


def during(column: str, first: date, after: date) -> Expression:
    return (col(column) >= first) & (col(column) < after)


def nations_of(t: Tables, region: str) -> DataFrame:
    chosen = t.region.where(col("r_name") == region)
    return chosen.join(t.nation, left_on="r_regionkey", right_on="n_regionkey")


def suppliers_of(t: Tables, nation: str) -> DataFrame:
    chosen = t.nation.where(col("n_name") == nation)
    return chosen.join(t.supplier, left_on="n_nationkey", right_on="s_nationkey")


def q01(t: Tables) -> DataFrame:
    return (
        t.lineitem.where(col("l_shipdate") <= date(1998, 9, 2))
        .groupby("l_returnflag", "l_linestatus")
        .agg(
            col("l_quantity").sum().alias("sum_qty"),
            col("l_extendedprice").sum().alias("sum_base_price"),
            NET.sum().alias("sum_disc_price"),
            (NET * (1 + col("l_tax"))).sum().alias("sum_charge"),
            col("l_quantity").mean().alias("avg_qty"),
            col("l_extendedprice").mean().alias("avg_price"),
            col("l_discount").mean().alias("avg_disc"),
            col("l_quantity").count().alias("count_order"),
        )
        .sort(["l_returnflag", "l_linestatus"])
    )


def q02(t: Tables) -> DataFrame:
    brass = t.part.where((col("p_size") == 15) & col("p_type").endswith("BRASS"))
    european = nations_of(t, "EUROPE").join(
        t.supplier, left_on="n_nationkey", right_on="s_nationkey"
    )
    offers = brass.join(t.partsupp, left_on="p_partkey", right_on="ps_partkey").join(
        european, left_on="ps_suppkey", right_on="s_suppkey"
    )
    cheapest = offers.groupby("p_partkey").agg(col("ps_supplycost").min())
    contact = ["s_address", "s_phone", "s_comment"]
    return (
        offers.join(cheapest, on=["p_partkey", "ps_supplycost"])
        .select("s_acctbal", "s_name", "n_name", "p_partkey", "p_mfgr", *contact)
        .sort(["s_acctbal", "n_name", "s_name", "p_partkey"], desc=[True, False, False, False])
        .limit(100)
    )


def q03(t: Tables) -> DataFrame:
    ordered = t.orders.where(col("o_orderdate") < date(1995, 3, 15))
    unshipped = t.lineitem.where(col("l_shipdate") > date(1995, 3, 15))
    return (
        t.customer.where(col("c_mktsegment") == "BUILDING")
        .join(ordered, left_on="c_custkey", right_on="o_custkey")
        .join(unshipped, left_on="o_orderkey", right_on="l_orderkey")
        .groupby("o_orderkey", "o_orderdate", "o_shippriority")
        .agg(REVENUE)
        .select("o_orderkey", "revenue", "o_orderdate", "o_shippriority")
        .sort(["revenue", "o_orderdate", "o_orderkey"], desc=[True, False, False])
        .limit(10)
    )


def q04(t: Tables) -> DataFrame:
    overdue = t.lineitem.where(col("l_commitdate") < col("l_receiptdate"))
    return (
        t.orders.where(during("o_orderdate", date(1993, 7, 1), date(1993, 10, 1)))
        .join(overdue, left_on="o_orderkey", right_on="l_orderkey", how="semi")
        .groupby("o_orderpriority")
        .agg(col("o_orderkey").count().alias("order_count"))
        .sort("o_orderpriority")
    )


def q05(t: Tables) -> DataFrame:
    ordered = t.orders.where(during("o_orderdate", date(1994, 1, 1), date(1995, 1, 1)))
    return (
        nations_of(t, "ASIA")
        .join(t.customer, left_on="n_nationkey", right_on="c_nationkey")
        .join(ordered, left_on="c_custkey", right_on="o_custkey")
        .join(t.lineitem, left_on="o_orderkey", right_on="l_orderkey")
        .join(
            t.supplier, left_on=["l_suppkey", "n_nationkey"], right_on=["s_suppkey", "s_nationkey"]
        )
        .groupby("n_name")
        .agg(REVENUE)
        .sort("revenue", desc=True)
    )


def q06(t: Tables) -> DataFrame:
    return t.lineitem.where(
        during("l_shipdate", date(1994, 1, 1), date(1995, 1, 1))
        & col("l_discount").between(0.05, 0.07)
        & (col("l_quantity") < 24)
    ).agg((col("l_extendedprice") * col("l_discount")).sum().alias("revenue"))


def q07(t: Tables) -> DataFrame:
    pair = t.nation.where(col("n_name").is_in(["FRANCE", "GERMANY"]))
    sellers = pair.join(t.supplier, left_on="n_nationkey", right_on="s_nationkey")
    buyers = pair.join(t.customer, left_on="n_nationkey", right_on="c_nationkey")
    sellers = sellers.select("s_suppkey", col("n_name").alias("supp_nation"))
    buyers = buyers.select("c_custkey", col("n_name").alias("cust_nation"))
    shipped = t.lineitem.where(during("l_shipdate", date(1995, 1, 1), date(1997, 1, 1)))
    return (
        sellers.join(shipped, left_on="s_suppkey", right_on="l_suppkey")
        .join(t.orders, left_on="l_orderkey", right_on="o_orderkey")
        .join(buyers, left_on="o_custkey", right_on="c_custkey")
        .where(col("supp_nation") != col("cust_nation"))
        .with_column("l_year", col("l_shipdate").year())
        .groupby("supp_nation", "cust_nation", "l_year")
        .agg(REVENUE)
        .sort(["supp_nation", "cust_nation", "l_year"])
    )


def q08(t: Tables) -> DataFrame:
    ordered = t.orders.where(during("o_orderdate", date(1995, 1, 1), date(1997, 1, 1)))
    america = nations_of(t, "AMERICA").select(col("n_nationkey").alias("american"))
    return (
        t.part.where(col("p_type") == "ECONOMY ANODIZED STEEL")
        .join(t.lineitem, left_on="p_partkey", right_on="l_partkey")
        .join(ordered, left_on="l_orderkey", right_on="o_orderkey")
        .join(t.customer, left_on="o_custkey", right_on="c_custkey")
        .join(america, left_on="c_nationkey", right_on="american")
        .join(t.supplier, left_on="l_suppkey", right_on="s_suppkey")
        .join(t.nation, left_on="s_nationkey", right_on="n_nationkey")
        .with_column("o_year", col("o_orderdate").year())
        .groupby("o_year")
        .agg(when(col("n_name") == "BRAZIL", NET).otherwise(0.0).sum().alias("brazil"), REVENUE)
        .select("o_year", (col("brazil") / col("revenue")).alias("mkt_share"))
        .sort("o_year")
    )


def q09(t: Tables) -> DataFrame:
    return (
        t.part.where(col("p_name").contains("green"))
        .join(t.partsupp, left_on="p_partkey", right_on="ps_partkey")
        .join(t.supplier, left_on="ps_suppkey", right_on="s_suppkey")
        .join(t.nation, left_on="s_nationkey", right_on="n_nationkey")
        .join(t.lineitem, left_on=["p_partkey", "ps_suppkey"], right_on=["l_partkey", "l_suppkey"])
        .join(t.orders, left_on="l_orderkey", right_on="o_orderkey")
        .with_column("o_year", col("o_orderdate").year())
        .groupby("n_name", "o_year")
        .agg((NET - col("ps_supplycost") * col("l_quantity")).sum().alias("sum_profit"))
        .sort(["n_name", "o_year"], desc=[False, True])
    )


def q10(t: Tables) -> DataFrame:
    about = ["c_acctbal", "n_name", "c_address", "c_phone", "c_comment"]
    returns = t.lineitem.where(col("l_returnflag") == "R")
    return (
        t.orders.where(during("o_orderdate", date(1993, 10, 1), date(1994, 1, 1)))
        .join(t.customer, left_on="o_custkey", right_on="c_custkey")
        .join(returns, left_on="o_orderkey", right_on="l_orderkey")
        .join(t.nation, left_on="c_nationkey", right_on="n_nationkey")
        .groupby("o_custkey", "c_name", *about)
        .agg(REVENUE)
        .select("o_custkey", "c_name", "revenue", *about)
        .sort(["revenue", "o_custkey"], desc=[True, False])
        .limit(20)
    )


def q11(t: Tables) -> DataFrame:
    held = suppliers_of(t, "GERMANY").join(t.partsupp, left_on="s_suppkey", right_on="ps_suppkey")
    worth = (col("ps_supplycost") * col("ps_availqty")).sum()
    return (
        held.groupby("ps_partkey")
        .agg(worth.alias("value"))
        .join(held.agg(worth.alias("total")), how="cross")
        .where(col("value") > col("total") * (0.0001 / t.scale))
        .select("ps_partkey", "value")
        .sort(["value", "ps_partkey"], desc=[True, False])
    )


def q12(t: Tables) -> DataFrame:
    high = when(col("o_orderpriority").is_in(["1-URGENT", "2-HIGH"]), 1).otherwise(0)
    return (
        t.lineitem.where(
            col("l_shipmode").is_in(["MAIL", "SHIP"])
            & (col("l_commitdate") < col("l_receiptdate"))
            & (col("l_shipdate") < col("l_commitdate"))
            & during("l_receiptdate", date(1994, 1, 1), date(1995, 1, 1))
        )
        .join(t.orders, left_on="l_orderkey", right_on="o_orderkey")
        .groupby("l_shipmode")
        .agg(high.sum().alias("high_line_count"), (1 - high).sum().alias("low_line_count"))
        .sort("l_shipmode")
    )


def q13(t: Tables) -> DataFrame:
    ordinary = t.orders.where(~col("o_comment").regexp("special.*requests"))
    return (
        t.customer.join(ordinary, left_on="c_custkey", right_on="o_custkey", how="left")
        .groupby("c_custkey")
        .agg(col("o_orderkey").count().alias("c_count"))
        .groupby("c_count")
        .agg(col("c_custkey").count().alias("custdist"))
        .sort(["custdist", "c_count"], desc=True)
    )


def q14(t: Tables) -> DataFrame:
    promotion = when(col("p_type").startswith("PROMO"), NET).otherwise(0.0)
    return (
        t.lineitem.where(during("l_shipdate", date(1995, 9, 1), date(1995, 10, 1)))
        .join(t.part, left_on="l_partkey", right_on="p_partkey")
        .agg(promotion.sum().alias("promotion"), REVENUE)
        .select((100 * col("promotion") / col("revenue")).alias("promo_revenue"))
    )


def q15(t: Tables) -> DataFrame:
    # Computed once, as float sums that are computed twice need not be equal.
    totals = (
        t.lineitem.where(during("l_shipdate", date(1996, 1, 1), date(1996, 4, 1)))
        .groupby("l_suppkey")
        .agg(REVENUE)
        .collect()
    )
    return (
        totals.join(totals.max("revenue"), on="revenue")
        .join(t.supplier, left_on="l_suppkey", right_on="s_suppkey")
        .select("l_suppkey", "s_name", "s_address", "s_phone", "revenue")
        .sort("l_suppkey")
    )


def q16(t: Tables) -> DataFrame:
    complaints = t.supplier.where(col("s_comment").regexp("Customer.*Complaints"))
    kind = ["p_brand", "p_type", "p_size"]
    return (
        t.part.where(
            (col("p_brand") != "Brand#45")
            & ~col("p_type").startswith("MEDIUM POLISHED")
            & col("p_size").is_in([49, 14, 23, 45, 19, 3, 36, 9])
        )
        .join(t.partsupp, left_on="p_partkey", right_on="ps_partkey")
        .join(complaints, left_on="ps_suppkey", right_on="s_suppkey", how="anti")
        .groupby(*kind)
        .agg(col("ps_suppkey").count_distinct().alias("supplier_cnt"))
        .sort(["supplier_cnt", *kind], desc=[True, False, False, False])
    )


def q17(t: Tables) -> DataFrame:
    boxes = t.part.where((col("p_brand") == "Brand#23") & (col("p_container") == "MED BOX"))
    sold = boxes.join(t.lineitem, left_on="p_partkey", right_on="l_partkey")
    usual = sold.groupby("p_partkey").agg(col("l_quantity").mean().alias("usual"))
    return (
        sold.join(usual, on="p_partkey")
        .where(col("l_quantity") < 0.2 * col("usual"))
        .sum("l_extendedprice")
        .select((col("l_extendedprice") / 7).alias("avg_yearly"))
    )


def q18(t: Tables) -> DataFrame:
    return (
        t.lineitem.groupby("l_orderkey")
        .agg(col("l_quantity").sum().alias("sum_qty"))
        .where(col("sum_qty") > 300)
        .join(t.orders, left_on="l_orderkey", right_on="o_orderkey")
        .join(t.customer, left_on="o_custkey", right_on="c_custkey")
        .select("c_name", "o_custkey", "l_orderkey", "o_orderdate", "o_totalprice", "sum_qty")
        .sort(["o_totalprice", "o_orderdate", "l_orderkey"], desc=[True, False, False])
        .limit(100)
    )


def q19(t: Tables) -> DataFrame:
    def offer(brand: int, size: str, packs: list[str], least: int, largest: int) -> Expression:
        return (
            (col("p_brand") == f"Brand#{brand}")
            & col("p_container").is_in([f"{size} {pack}" for pack in packs])
            & col("l_quantity").between(least, least + 10)
            & col("p_size").between(1, largest)
        )

    by_air = col("l_shipmode").is_in(["AIR", "AIR REG"])
    return (
        t.lineitem.where(by_air & (col("l_shipinstruct") == "DELIVER IN PERSON"))
        .join(t.part, left_on="l_partkey", right_on="p_partkey")
        .where(
            offer(12, "SM", ["CASE", "BOX", "PACK", "PKG"], 1, 5)
            | offer(23, "MED", ["BAG", "BOX", "PACK", "PKG"], 10, 10)
            | offer(34, "LG", ["CASE", "BOX", "PACK", "PKG"], 20, 15)
        )
        .agg(REVENUE)
    )


def q20(t: Tables) -> DataFrame:
    sold = (
        t.lineitem.where(during("l_shipdate", date(1994, 1, 1), date(1995, 1, 1)))
        .groupby("l_partkey", "l_suppkey")
        .agg(col("l_quantity").sum().alias("sold"))
    )
    surplus = (
        t.part.where(col("p_name").startswith("forest"))
        .join(t.partsupp, left_on="p_partkey", right_on="ps_partkey")
        .join(sold, left_on=["p_partkey", "ps_suppkey"], right_on=["l_partkey", "l_suppkey"])
        .where(col("ps_availqty") > 0.5 * col("sold"))
    )
    return (
        suppliers_of(t, "CANADA")
        .join(surplus, left_on="s_suppkey", right_on="ps_suppkey", how="semi")
        .select("s_name", "s_address")
        .sort("s_name")
    )


def q21(t: Tables) -> DataFrame:
    def supplier_range(items: DataFrame) -> DataFrame:
        # Cheaper than a distinct count, and enough to tell one supplier from several.
        ends = col("l_suppkey").min().alias("low"), col("l_suppkey").max().alias("high")
        return items.groupby("l_orderkey").agg(*ends)

    overdue = t.lineitem.where(col("l_receiptdate") > col("l_commitdate"))
    several = supplier_range(t.lineitem).where(col("low") != col("high"))
    one_overdue = supplier_range(overdue).where(col("low") == col("high"))
    fulfilled = t.orders.where(col("o_orderstatus") == "F")
    return (
        suppliers_of(t, "SAUDI ARABIA")
        .join(overdue, left_on="s_suppkey", right_on="l_suppkey")
        .join(fulfilled, left_on="l_orderkey", right_on="o_orderkey")
        .join(several, on="l_orderkey", how="semi")
        .join(one_overdue, on="l_orderkey", how="semi")
        .groupby("s_name")
        .agg(col("l_orderkey").count().alias("numwait"))
        .sort(["numwait", "s_name"], desc=[True, False])
        .limit(100)
    )


def q22(t: Tables) -> DataFrame:
    nearby = t.customer.with_column("cntrycode", col("c_phone").left(2)).where(
        col("cntrycode").is_in(["13", "31", "23", "29", "30", "18", "17"])
    )
    usual = nearby.where(col("c_acctbal") > 0).agg(col("c_acctbal").mean().alias("usual"))
    return (
        nearby.join(usual, how="cross")
        .where(col("c_acctbal") > col("usual"))
        .join(t.orders, left_on="c_custkey", right_on="o_custkey", how="anti")
        .groupby("cntrycode")
        .agg(col("c_custkey").count().alias("numcust"), col("c_acctbal").sum().alias("totacctbal"))
        .sort("cntrycode")
    )
