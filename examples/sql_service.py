"""A SQL service on this host's loopback address, whose clients share one ProcessEngine.

python examples/sql_service.py sales='sales/*.parquet' [--port 8000] [--ranks 2]

POST /query    {"sql": ..., "name": ..., "time_limit": ..., "memory_limit": ..., "priority": ...}
GET  /queries  The unfinished queries.
POST /cancel   {"query": an ID or a name}

It has no accounts: every user of this host can read the tables and cancel any query.
"""

import argparse
import json
import re
import traceback
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import polars as pl

import polars_spmd as spmd

# No time limit stops Polars while it translates SQL, which takes seconds for a long expression.
MOST_REQUEST_BYTES = 2048
MOST_ROWS, MOST_SECONDS = 10_000, 60
OPTIONS = {"name", "time_limit", "memory_limit", "priority"}

# The words that may stand before "(". Add the functions that you need, but no table function.
BEFORE_PARENTHESIS = re.compile(
    "select|distinct|from|join|on|using|where|by|having|as|in|exists|union|all|over|filter"
    "|and|or|not|between|case|when|then|else|cast|coalesce|nullif|extract|abs|round|floor|ceil"
    "|lower|upper|length|count|sum|avg|min|max|median|stddev|rank|row_number|lag|lead"
)
# The places of a string, written "?", in which it cannot be the name of a table.
STRING_AS_VALUE = re.compile(
    r"([=<>|]|\b(i?like|between|and|when|then|else|date|timestamp|interval))\s*\?"
    r"|\bin\s*\(\s*\?(\s*,\s*\?)*\s*\)"
)


def check_sql(sql: str) -> None:
    """Allow only a part of SQL, in which a query can name nothing but the registered tables.

    Polars reads files for `read_csv('path')` and `FROM 'path'`, and writes them for `COPY`, some
    while it translates the query. So this looks at the text, and lists what is allowed: quotes,
    escapes and comments give a forbidden name too many spellings.
    """
    bare = re.sub(r"'[^'\\]*'", "?", sql).lower()
    if not re.fullmatch(r"\s*(select|with)\b[\w\s?.,()*/%+<>=!|:-]*", bare, re.ASCII):
        raise ValueError("send one SELECT, without quoted names, backslashes or a semicolon")
    if "--" in bare or "/*" in bare:
        raise ValueError("comments are not allowed")
    for dot, word in re.findall(r"(\.\s*)?\b(\w+)\s*\(", bare):
        if dot or not BEFORE_PARENTHESIS.fullmatch(word):
            raise ValueError(f"the function {dot}{word} is not allowed")
    if "?" in STRING_AS_VALUE.sub(" ", bare):
        raise ValueError("a string must follow a comparison, LIKE, IN, THEN, DATE or the like")


class Service(ThreadingHTTPServer):
    """Gives each request a thread, which runs its query on the one engine."""

    def __init__(self, engine: spmd.ProcessEngine, tables: dict[str, pl.LazyFrame], port: int = 0):
        super().__init__(("127.0.0.1", port), Handler)
        self.engine, self.tables = engine.with_options(time_limit=MOST_SECONDS), tables

    def query(self, request: dict[str, Any]) -> dict[str, Any]:
        sql = request.pop("sql", None)
        if not isinstance(sql, str) or request.keys() - OPTIONS:
            raise ValueError(f"send sql as a string, and any of {', '.join(sorted(OPTIONS))}")
        engine = self.engine.with_options(**request)
        if (request.get("time_limit") or 0) > MOST_SECONDS:
            raise ValueError(f"time_limit must be at most {MOST_SECONDS} seconds")
        check_sql(sql)
        # A context for each query, so that none can change another's tables.
        query = pl.SQLContext(self.tables).execute(sql)
        rows = query.head(MOST_ROWS + 1).collect(engine=engine)
        return {"rows": records(rows.head(MOST_ROWS)), "truncated": rows.height > MOST_ROWS}


def records(rows: pl.DataFrame) -> Any:
    return json.loads(rows.write_json())


class Handler(BaseHTTPRequestHandler):
    server: Service
    timeout = 10  # For a client that stops sending.

    def do_GET(self) -> None:
        try:
            status, answer = self.answer()
        except spmd.QueryCancelledError as error:
            is_late = "at its time_limit" in str(error)
            status = HTTPStatus.GATEWAY_TIMEOUT if is_late else HTTPStatus.CONFLICT
            answer = str(error)
        except (ValueError, TypeError, pl.exceptions.PolarsError, spmd.FallbackError) as error:
            # The rest can show the plan, with the server's paths.
            status, answer = HTTPStatus.BAD_REQUEST, str(error).partition("\n")[0]
        except spmd.SPMDError as error:  # Too little memory, or a lost rank.
            status, answer = HTTPStatus.SERVICE_UNAVAILABLE, str(error)
        except (Exception, pl.exceptions.PanicException):
            traceback.print_exc()
            status, answer = HTTPStatus.INTERNAL_SERVER_ERROR, "see the server's log"
        body = json.dumps(answer if status < 400 else {"error": answer}).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_POST = do_GET

    def answer(self) -> tuple[HTTPStatus, Any]:
        # A web page can point its own host name at 127.0.0.1, but the browser then sends that name.
        port = self.server.server_port
        if self.headers["Host"] not in (f"127.0.0.1:{port}", f"localhost:{port}"):
            return HTTPStatus.FORBIDDEN, f"use the address 127.0.0.1:{port}"
        if (self.command, self.path) == ("GET", "/queries"):
            return HTTPStatus.OK, records(self.server.engine.queries())
        if self.command != "POST" or self.path not in ("/query", "/cancel"):
            return HTTPStatus.NOT_FOUND, "use POST /query, GET /queries or POST /cancel"
        # A browser sends this type for another site's page only if the server has agreed first.
        if self.headers.get_content_type() != "application/json":
            return HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "send Content-Type: application/json"
        size = int(self.headers.get("Content-Length", 0))
        if not 0 <= size <= MOST_REQUEST_BYTES:
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"send at most {MOST_REQUEST_BYTES} bytes"
        request = json.loads(self.rfile.read(size))
        if not isinstance(request, dict):
            raise TypeError("send a JSON object")
        if self.path == "/query":
            return HTTPStatus.OK, self.server.query(request)
        self.server.engine.cancel(request.get("query"))
        return HTTPStatus.ACCEPTED, {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serves SQL queries on Parquet tables.")
    parser.add_argument("tables", nargs="+", metavar="NAME=PATH")
    parser.add_argument("--port", type=int, default=0, help="by default, any free one")
    parser.add_argument("--ranks", type=int, help="by default, one for each core")
    arguments = parser.parse_args()
    paths = dict(each.split("=", 1) for each in arguments.tables)
    tables = {name: pl.scan_parquet(path) for name, path in paths.items()}
    with (
        suppress(KeyboardInterrupt),
        # A fallback would gather a client's whole table in one process.
        spmd.ProcessEngine(arguments.ranks, fallback="raise", progress=False) as engine,
        Service(engine, tables, arguments.port) as service,
    ):
        print(f"http://127.0.0.1:{service.server_port}", flush=True)
        service.serve_forever()
