"""The 22 queries in Bodo's pandas API, with the joins and ties of `benchmarks.tpch.queries`."""

from datetime import date

import pandas
from bodo.pandas import DataFrame, Series

from benchmarks.peers import tables

Tables = tables.Tables[DataFrame]


def during(days: Series, first: date, after: date) -> Series:
    return (days >= first) & (days < after)


def net(items: DataFrame) -> Series:
    return items.l_extendedprice * (1 - items.l_discount)


def revenue_by(items: DataFrame, *keys: str) -> DataFrame:
    items["revenue"] = net(items)
    return items.groupby([*keys], as_index=False)["revenue"].sum()


def single(value: float) -> pandas.DataFrame:
    return pandas.DataFrame({"value": [float(value)]})


def nations_of(t: Tables, name: str) -> DataFrame:
    region = t.region
    return t.nation.merge(
        region[region.r_name == name], left_on="n_regionkey", right_on="r_regionkey"
    )


def suppliers_of(t: Tables, name: str) -> DataFrame:
    nation = t.nation
    return t.supplier.merge(
        nation[nation.n_name == name], left_on="s_nationkey", right_on="n_nationkey"
    )


def ordered_during(t: Tables, first: date, after: date) -> DataFrame:
    orders = t.orders
    return orders[during(orders.o_orderdate, first, after)]


def shipped_during(t: Tables, first: date, after: date) -> DataFrame:
    items = t.lineitem
    return items[during(items.l_shipdate, first, after)]


def overdue_items(t: Tables) -> DataFrame:
    items = t.lineitem
    return items[items.l_commitdate < items.l_receiptdate]


def q01(t: Tables) -> DataFrame:
    items = t.lineitem
    items = items[items.l_shipdate <= date(1998, 9, 2)]
    items["net"] = net(items)
    items["charge"] = net(items) * (1 + items.l_tax)
    status = ["l_returnflag", "l_linestatus"]
    summary = items.groupby(status, as_index=False).agg(
        sum_qty=("l_quantity", "sum"),
        sum_base_price=("l_extendedprice", "sum"),
        sum_disc_price=("net", "sum"),
        sum_charge=("charge", "sum"),
        avg_qty=("l_quantity", "mean"),
        avg_price=("l_extendedprice", "mean"),
        avg_disc=("l_discount", "mean"),
        count_order=("l_quantity", "count"),
    )
    return summary.sort_values(status)


def q02(t: Tables) -> DataFrame:
    part = t.part
    offers = (
        part[(part.p_size == 15) & part.p_type.str.endswith("BRASS")]
        .merge(t.partsupp, left_on="p_partkey", right_on="ps_partkey")
        .merge(t.supplier, left_on="ps_suppkey", right_on="s_suppkey")
        .merge(nations_of(t, "EUROPE"), left_on="s_nationkey", right_on="n_nationkey")
    )
    cheapest = offers.groupby("p_partkey", as_index=False)["ps_supplycost"].min()
    best = offers.merge(cheapest, on=["p_partkey", "ps_supplycost"])
    best = best[
        [
            "s_acctbal",
            "s_name",
            "n_name",
            "p_partkey",
            "p_mfgr",
            "s_address",
            "s_phone",
            "s_comment",
        ]
    ]
    order = ["s_acctbal", "n_name", "s_name", "p_partkey"]
    return best.sort_values(order, ascending=[False, True, True, True]).head(100)


def q03(t: Tables) -> DataFrame:
    customer, orders, items, day = t.customer, t.orders, t.lineitem, date(1995, 3, 15)
    unshipped = (
        customer[customer.c_mktsegment == "BUILDING"]
        .merge(orders[orders.o_orderdate < day], left_on="c_custkey", right_on="o_custkey")
        .merge(items[items.l_shipdate > day], left_on="o_orderkey", right_on="l_orderkey")
    )
    totals = revenue_by(unshipped, "l_orderkey", "o_orderdate", "o_shippriority")
    return (
        totals[["l_orderkey", "revenue", "o_orderdate", "o_shippriority"]]
        .sort_values(["revenue", "o_orderdate", "l_orderkey"], ascending=[False, True, True])
        .head(10)
    )


def q04(t: Tables) -> DataFrame:
    orders = ordered_during(t, date(1993, 7, 1), date(1993, 10, 1))
    return (
        orders[orders.o_orderkey.isin(overdue_items(t).l_orderkey)]
        .groupby("o_orderpriority", as_index=False)["o_orderkey"]
        .count()
        .sort_values("o_orderpriority")
    )


def q05(t: Tables) -> DataFrame:
    orders = ordered_during(t, date(1994, 1, 1), date(1995, 1, 1))
    local = (
        t.customer.merge(nations_of(t, "ASIA"), left_on="c_nationkey", right_on="n_nationkey")
        .merge(orders, left_on="c_custkey", right_on="o_custkey")
        .merge(t.lineitem, left_on="o_orderkey", right_on="l_orderkey")
        .merge(
            t.supplier, left_on=["l_suppkey", "c_nationkey"], right_on=["s_suppkey", "s_nationkey"]
        )
    )
    return revenue_by(local, "n_name").sort_values("revenue", ascending=False)


def q06(t: Tables) -> pandas.DataFrame:
    items = shipped_during(t, date(1994, 1, 1), date(1995, 1, 1))
    items = items[(items.l_discount >= 0.05) & (items.l_discount <= 0.07) & (items.l_quantity < 24)]
    return single((items.l_extendedprice * items.l_discount).sum())


def q07(t: Tables) -> DataFrame:
    nation = t.nation
    pair = nation[nation.n_name.isin(["FRANCE", "GERMANY"])][["n_nationkey", "n_name"]]
    sellers = t.supplier.merge(pair, left_on="s_nationkey", right_on="n_nationkey")
    buyers = t.customer.merge(pair, left_on="c_nationkey", right_on="n_nationkey")
    trade = (
        shipped_during(t, date(1995, 1, 1), date(1997, 1, 1))
        .merge(sellers, left_on="l_suppkey", right_on="s_suppkey")
        .merge(t.orders, left_on="l_orderkey", right_on="o_orderkey")
        .merge(buyers, left_on="o_custkey", right_on="c_custkey")
    )
    trade["l_year"] = trade.l_shipdate.dt.year
    keys = ["n_name_x", "n_name_y", "l_year"]
    totals = revenue_by(trade, *keys)
    # Bodo fails if it can move the comparison of the nations into a join.
    totals.execute_plan()
    return totals[totals.n_name_x != totals.n_name_y].sort_values(keys)


def q08(t: Tables) -> DataFrame:
    part, orders = t.part, ordered_during(t, date(1995, 1, 1), date(1997, 1, 1))
    america = nations_of(t, "AMERICA")[["n_nationkey"]].rename(columns={"n_nationkey": "american"})
    market = (
        part[part.p_type == "ECONOMY ANODIZED STEEL"]
        .merge(t.lineitem, left_on="p_partkey", right_on="l_partkey")
        .merge(orders, left_on="l_orderkey", right_on="o_orderkey")
        .merge(t.customer, left_on="o_custkey", right_on="c_custkey")
        .merge(america, left_on="c_nationkey", right_on="american")
        .merge(t.supplier, left_on="l_suppkey", right_on="s_suppkey")
        .merge(t.nation, left_on="s_nationkey", right_on="n_nationkey")
    )
    market["o_year"] = market.o_orderdate.dt.year
    market["volume"] = net(market)
    market["brazil"] = market.volume.where(market.n_name == "BRAZIL", 0.0)
    years = market.groupby("o_year", as_index=False)[["brazil", "volume"]].sum()
    years["mkt_share"] = years.brazil / years.volume
    return years[["o_year", "mkt_share"]].sort_values("o_year")


def q09(t: Tables) -> DataFrame:
    part = t.part
    sold = (
        part[part.p_name.str.contains("green", regex=False)]
        .merge(t.partsupp, left_on="p_partkey", right_on="ps_partkey")
        .merge(t.supplier, left_on="ps_suppkey", right_on="s_suppkey")
        .merge(t.nation, left_on="s_nationkey", right_on="n_nationkey")
        .merge(t.lineitem, left_on=["p_partkey", "ps_suppkey"], right_on=["l_partkey", "l_suppkey"])
        .merge(t.orders, left_on="l_orderkey", right_on="o_orderkey")
    )
    sold["o_year"] = sold.o_orderdate.dt.year
    sold["profit"] = net(sold) - sold.ps_supplycost * sold.l_quantity
    totals = sold.groupby(["n_name", "o_year"], as_index=False)["profit"].sum()
    return totals.sort_values(["n_name", "o_year"], ascending=[True, False])


def q10(t: Tables) -> DataFrame:
    items, orders = t.lineitem, ordered_during(t, date(1993, 10, 1), date(1994, 1, 1))
    returns = (
        t.customer.merge(orders, left_on="c_custkey", right_on="o_custkey")
        .merge(items[items.l_returnflag == "R"], left_on="o_orderkey", right_on="l_orderkey")
        .merge(t.nation, left_on="c_nationkey", right_on="n_nationkey")
    )
    about = ["c_acctbal", "n_name", "c_address", "c_phone", "c_comment"]
    return (
        revenue_by(returns, "c_custkey", "c_name", *about)[
            ["c_custkey", "c_name", "revenue", *about]
        ]
        .sort_values(["revenue", "c_custkey"], ascending=[False, True])
        .head(20)
    )


def q11(t: Tables) -> DataFrame:
    held = t.partsupp.merge(suppliers_of(t, "GERMANY"), left_on="ps_suppkey", right_on="s_suppkey")
    held["worth"] = held.ps_supplycost * held.ps_availqty
    parts = held.groupby("ps_partkey", as_index=False)["worth"].sum()
    important = parts[parts.worth > held.worth.sum() * (0.0001 / t.scale)]
    return important.sort_values(["worth", "ps_partkey"], ascending=[False, True])


def q12(t: Tables) -> DataFrame:
    items = overdue_items(t)
    items = items[
        items.l_shipmode.isin(["MAIL", "SHIP"])
        & (items.l_shipdate < items.l_commitdate)
        & during(items.l_receiptdate, date(1994, 1, 1), date(1995, 1, 1))
    ].merge(t.orders, left_on="l_orderkey", right_on="o_orderkey")
    items["high"] = items.o_orderpriority.isin(["1-URGENT", "2-HIGH"])
    items["low"] = ~items.high
    counts = items.groupby("l_shipmode", as_index=False)[["high", "low"]].sum()
    return counts.sort_values("l_shipmode")


def q13(t: Tables) -> DataFrame:
    orders = t.orders
    ordinary = orders[~orders.o_comment.str.contains("special.*requests")]
    return (
        t.customer.merge(ordinary, left_on="c_custkey", right_on="o_custkey", how="left")
        .groupby("c_custkey", as_index=False)
        .agg(c_count=("o_orderkey", "count"))
        .groupby("c_count", as_index=False)
        .agg(custdist=("c_custkey", "count"))
        .sort_values(["custdist", "c_count"], ascending=False)
    )


def q14(t: Tables) -> pandas.DataFrame:
    sold = shipped_during(t, date(1995, 9, 1), date(1995, 10, 1)).merge(
        t.part, left_on="l_partkey", right_on="p_partkey"
    )
    sold["volume"] = net(sold)
    sold["promoted"] = sold.volume.where(sold.p_type.str.startswith("PROMO"), 0.0)
    # Computed once for both sums.
    sold = sold[["volume", "promoted"]]
    sold.execute_plan()
    return single(100 * sold.promoted.sum() / sold.volume.sum())


def q15(t: Tables) -> DataFrame:
    totals = revenue_by(shipped_during(t, date(1996, 1, 1), date(1996, 4, 1)), "l_suppkey")
    # Computed once, as float sums that are computed twice need not be equal.
    totals.execute_plan()
    top = totals[totals.revenue == totals.revenue.max()]
    top = t.supplier.merge(top, left_on="s_suppkey", right_on="l_suppkey")
    return top[["s_suppkey", "s_name", "s_address", "s_phone", "revenue"]].sort_values("s_suppkey")


def q16(t: Tables) -> DataFrame:
    part, supplier = t.part, t.supplier
    complaints = supplier[supplier.s_comment.str.contains("Customer.*Complaints")]
    offers = part[
        (part.p_brand != "Brand#45")
        & ~part.p_type.str.startswith("MEDIUM POLISHED")
        & part.p_size.isin([49, 14, 23, 45, 19, 3, 36, 9])
    ].merge(t.partsupp, left_on="p_partkey", right_on="ps_partkey")
    kind = ["p_brand", "p_type", "p_size"]
    return (
        offers[~offers.ps_suppkey.isin(complaints.s_suppkey)]
        .groupby(kind, as_index=False)
        .agg(supplier_cnt=("ps_suppkey", "nunique"))
        .sort_values(["supplier_cnt", *kind], ascending=[False, True, True, True])
    )


def q17(t: Tables) -> pandas.DataFrame:
    part = t.part
    boxes = part[(part.p_brand == "Brand#23") & (part.p_container == "MED BOX")]
    sold = t.lineitem.merge(boxes, left_on="l_partkey", right_on="p_partkey")
    usual = sold.groupby("l_partkey", as_index=False).agg(usual=("l_quantity", "mean"))
    sold = sold.merge(usual, on="l_partkey")
    return single(sold[sold.l_quantity < 0.2 * sold.usual].l_extendedprice.sum() / 7)


def q18(t: Tables) -> DataFrame:
    totals = t.lineitem.groupby("l_orderkey", as_index=False)["l_quantity"].sum()
    large = (
        totals[totals.l_quantity > 300]
        .merge(t.orders, left_on="l_orderkey", right_on="o_orderkey")
        .merge(t.customer, left_on="o_custkey", right_on="c_custkey")
    )
    return (
        large[["c_name", "c_custkey", "o_orderkey", "o_orderdate", "o_totalprice", "l_quantity"]]
        .sort_values(["o_totalprice", "o_orderdate", "o_orderkey"], ascending=[False, True, True])
        .head(100)
    )


def q19(t: Tables) -> pandas.DataFrame:
    items = t.lineitem
    sold = items[
        items.l_shipmode.isin(["AIR", "AIR REG"]) & (items.l_shipinstruct == "DELIVER IN PERSON")
    ].merge(t.part, left_on="l_partkey", right_on="p_partkey")

    def offer(brand: int, size: str, packs: list[str], least: int, largest: int) -> Series:
        is_kind = sold.p_container.isin([f"{size} {pack}" for pack in packs])
        is_amount = (sold.l_quantity >= least) & (sold.l_quantity <= least + 10)
        is_size = (sold.p_size >= 1) & (sold.p_size <= largest)
        return (sold.p_brand == f"Brand#{brand}") & is_kind & is_amount & is_size

    small = offer(12, "SM", ["CASE", "BOX", "PACK", "PKG"], 1, 5)
    medium = offer(23, "MED", ["BAG", "BOX", "PACK", "PKG"], 10, 10)
    large = offer(34, "LG", ["CASE", "BOX", "PACK", "PKG"], 20, 15)
    return single(net(sold[small | medium | large]).sum())


def q20(t: Tables) -> DataFrame:
    part, canadian = t.part, suppliers_of(t, "CANADA")
    items = shipped_during(t, date(1994, 1, 1), date(1995, 1, 1))
    sold = items.groupby(["l_partkey", "l_suppkey"], as_index=False)["l_quantity"].sum()
    held = (
        part[part.p_name.str.startswith("forest")]
        .merge(t.partsupp, left_on="p_partkey", right_on="ps_partkey")
        .merge(sold, left_on=["ps_partkey", "ps_suppkey"], right_on=["l_partkey", "l_suppkey"])
    )
    surplus = held[held.ps_availqty > 0.5 * held.l_quantity]
    chosen = canadian[canadian.s_suppkey.isin(surplus.ps_suppkey)]
    return chosen[["s_name", "s_address"]].sort_values("s_name")


def q21(t: Tables) -> DataFrame:
    def supplier_range(items: DataFrame) -> DataFrame:
        # Cheaper than a distinct count, and enough to tell one supplier from several.
        by_order = items.groupby("l_orderkey", as_index=False)
        return by_order.agg(low=("l_suppkey", "min"), high=("l_suppkey", "max"))

    orders, everyone, overdue = (
        t.orders,
        supplier_range(t.lineitem),
        supplier_range(overdue_items(t)),
    )
    return (
        overdue_items(t)
        .merge(suppliers_of(t, "SAUDI ARABIA"), left_on="l_suppkey", right_on="s_suppkey")
        .merge(orders[orders.o_orderstatus == "F"], left_on="l_orderkey", right_on="o_orderkey")
        .merge(everyone[everyone.low != everyone.high][["l_orderkey"]], on="l_orderkey")
        .merge(overdue[overdue.low == overdue.high][["l_orderkey"]], on="l_orderkey")
        .groupby("s_name", as_index=False)
        .agg(numwait=("l_orderkey", "count"))
        .sort_values(["numwait", "s_name"], ascending=[False, True])
        .head(100)
    )


def q22(t: Tables) -> DataFrame:
    customer = t.customer
    customer["cntrycode"] = customer.c_phone.str.slice(0, 2)
    nearby = customer[customer.cntrycode.isin(["13", "31", "23", "29", "30", "18", "17"])]
    rich = nearby[nearby.c_acctbal > nearby[nearby.c_acctbal > 0].c_acctbal.mean()]
    return (
        rich[~rich.c_custkey.isin(t.orders.o_custkey)]
        .groupby("cntrycode", as_index=False)
        .agg(numcust=("c_custkey", "count"), totacctbal=("c_acctbal", "sum"))
        .sort_values("cntrycode")
    )
