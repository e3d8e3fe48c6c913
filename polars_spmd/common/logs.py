"""The package's one logger. Each of its records has the attributes `rank` and `query`."""

import logging

logger = logging.getLogger("polars_spmd")

Log = logging.LoggerAdapter[logging.Logger]


def log_for(rank: int | None, query: str | None = None) -> Log:
    """`query` is the ID of the query or collective that the records are about, if there is one."""
    return logging.LoggerAdapter(logger, {"rank": rank, "query": query})


def _complete(record: logging.LogRecord) -> bool:
    """A format that names the attributes must work for every record."""
    vars(record).setdefault("rank", None)
    vars(record).setdefault("query", None)
    return True


logger.addFilter(_complete)
