"""What SQL users write is distributed, and gives plain Polars' answer."""

from datetime import date

import polars as pl
import pytest

from tests.support.ranks import check, cut, on_ranks

SALES = pl.DataFrame(
    {
        "id": range(10),
        "shop": [1, 2, 1, None, 3, 2, 1, 5, 3, 1],
        "amount": [10, 40, None, 25, 40, 5, 70, 15, 30, 10],
        "item": ["tea", "Rye", "tea", None, "fig", "oat", "rye", "fig", "tea", "oat"],
        "day": [date(2024, 1 + n % 3, 1 + 3 * n) for n in range(10)],
        "tags": [[1, 2], [], [3], None, [4, 5], [6], [1], [2], [], [7]],
    }
)
SHOPS = pl.DataFrame(
    {"shop": [3, 1, 4, 2], "city": ["Oslo", "Rome", "Oslo", None], "goal": [35, 20, 10, 5]}
)
JOIN = "SELECT id, city FROM sales {} JOIN shops ON sales.shop = shops.shop ORDER BY id, city"
SET = "SELECT shop FROM sales {} SELECT shop FROM shops ORDER BY shop"
WINDOW = "SELECT id, {} AS value FROM sales ORDER BY id"

QUERIES = {
    "where": "SELECT * EXCLUDE tags FROM sales WHERE amount BETWEEN 10 AND 40 AND item LIKE '%e%'",
    "case": "SELECT CASE WHEN amount > 20 THEN 'high' ELSE COALESCE(item, '?') END c FROM sales",
    "functions": """
        SELECT UPPER(item) || '!' AS a, CAST(amount AS VARCHAR) AS b, ROUND(SQRT(amount), 2) AS c,
               EXTRACT(MONTH FROM day) AS d, day + INTERVAL '1 month' AS e FROM sales""",
    "aggregates": "SELECT COUNT(*) n, COUNT(DISTINCT item) k, AVG(amount) a, MAX(day) d FROM sales",
    "having": """
        SELECT shop, SUM(amount) AS total FROM sales GROUP BY shop HAVING COUNT(*) > 1
        ORDER BY total DESC""",
    "limit": "SELECT id FROM sales ORDER BY amount DESC NULLS LAST, id LIMIT 4 OFFSET 1",
    "distinct": "SELECT DISTINCT item FROM sales ORDER BY item",
    "distinct on": "SELECT DISTINCT ON (shop) shop, day FROM sales ORDER BY shop, day DESC",
    **{f"{how} join": JOIN.format(how) for how in ("INNER", "LEFT", "RIGHT", "FULL")},
    "anti join": "SELECT id FROM sales ANTI JOIN shops USING (shop) ORDER BY id",
    "cross join": "SELECT id, goal FROM sales CROSS JOIN shops ORDER BY id, goal",
    "inequality join": """
        SELECT id, goal FROM sales JOIN shops ON sales.amount < shops.goal ORDER BY id, goal""",
    "self join": """
        SELECT a.id, b.id AS other FROM sales a, sales b WHERE a.item = b.item AND a.id < b.id
        ORDER BY 1, 2""",
    **{how: SET.format(how) for how in ("UNION", "UNION ALL", "INTERSECT", "EXCEPT")},
    "cte": """
        WITH totals AS (SELECT shop, SUM(amount) AS total FROM sales GROUP BY shop)
        SELECT * FROM totals WHERE total > (SELECT AVG(total) FROM totals) ORDER BY shop""",
    "in": "SELECT id FROM sales WHERE shop IN (SELECT shop FROM shops WHERE goal > 5) ORDER BY id",
    "not in": "SELECT id FROM sales WHERE shop NOT IN (SELECT shop FROM shops) ORDER BY id",
    "in, or": "SELECT id FROM sales WHERE shop IN (SELECT shop FROM shops) OR id = 7 ORDER BY id",
    "scalar of no rows": "SELECT id, (SELECT goal FROM shops WHERE shop = 9) AS goal FROM sales",
    "exists": """
        SELECT goal FROM shops
        WHERE EXISTS (SELECT 1 FROM sales WHERE sales.shop = shops.shop AND amount > goal)
        ORDER BY goal""",
    "correlated": """
        SELECT goal, (SELECT MAX(amount) FROM sales WHERE sales.shop = shops.shop) AS best
        FROM shops ORDER BY goal""",
    "window": WINDOW.format("SUM(amount) OVER (PARTITION BY shop ORDER BY day)"),
    "row number": WINDOW.format("ROW_NUMBER() OVER (ORDER BY day DESC)"),
    "two order keys": WINDOW.format("SUM(id) OVER (ORDER BY item, day)"),
    "two order keys in groups": WINDOW.format("SUM(id) OVER (PARTITION BY shop ORDER BY item, id)"),
    "lag": WINDOW.format("LAG(amount) OVER (PARTITION BY item ORDER BY id)"),
    "values": """
        SELECT id, name FROM sales JOIN (VALUES (1, 'one'), (2, 'two')) AS v(shop, name)
        USING (shop) ORDER BY id""",
    "unnest": "SELECT id, UNNEST(tags) AS tag FROM sales",
}

POLARS_2_QUERIES = {
    "rollup": """
        SELECT shop, item, GROUPING(shop, item) AS level, SUM(amount) AS total FROM sales
        GROUP BY ROLLUP (shop, item) ORDER BY 1, 2, 3""",
    "scalar": "SELECT id FROM sales WHERE amount > (SELECT goal FROM shops WHERE shop = 1)",
    "sum of a constant": "SELECT shop, SUM(1) AS n FROM sales GROUP BY shop ORDER BY shop",
    "quantified": "SELECT id FROM sales WHERE amount > ALL (SELECT goal FROM shops) ORDER BY id",
}


def check_sql(text, **options):
    def query(sales, shops):
        return pl.SQLContext(sales=sales, shops=shops).execute(text)

    return check(query, cut(SALES, 4, 0), cut(SHOPS, 1, 2), **options)


@pytest.mark.parametrize("name", QUERIES)
def test_query_is_distributed(name):
    assert check_sql(QUERIES[name], strategies=["shuffle"]).height > 0


@pytest.mark.skipif(pl.__version__.startswith("1."), reason="Polars 1 cannot run these")
@pytest.mark.parametrize("name", POLARS_2_QUERIES)
def test_query_of_polars_2_is_distributed(name):
    assert check_sql(POLARS_2_QUERIES[name], strategies=["shuffle"]).height > 0


def test_scalar_subquery_with_a_row_on_each_rank_is_an_error():
    def work(engine):
        row = engine.partitioned(pl.DataFrame({"x": [engine.rank]}))
        return row.sql("SELECT * FROM self WHERE x = (SELECT x FROM self)").collect(engine=engine)

    with pytest.raises(pl.exceptions.ComputeError, match="single value"):
        on_ranks(work)


def test_conditions_on_one_table_are_applied_before_the_join():
    query = pl.SQLContext(sales=SALES, shops=SHOPS).execute(
        """
        SELECT id FROM sales, shops
        WHERE sales.shop = shops.shop AND item IN ('tea', 'fig') AND city NOT LIKE 'O%'
        """
    )

    (plan,) = on_ranks(lambda engine: engine.explain(query), ranks=1)

    before, after = plan.split("inner join")
    assert before.count("  filter ") == 2
    assert "filter" not in after
