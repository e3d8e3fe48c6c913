"""`from_map`, written into a plan as a Python source that `translate` knows."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, TypeVar

import polars as pl
from polars.io.plugins import register_io_source

from polars_spmd.common.schemas import frame_of
from polars_spmd.common.text import escaped
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.dsl.references import wrapped
from polars_spmd.streaming.udfs.items import item_name
from polars_spmd.streaming.udfs.loader_thread import on_one_thread
from polars_spmd.streaming.udfs.returned_frames import declared_schema, with_schema

# Only plain Polars needs this column, so `translate` leaves it out.
FILTER_BARRIER = helper_name("filter barrier")

T = TypeVar("T")
_Loaded = pl.DataFrame | pl.LazyFrame


def from_map(
    fn: Callable[[T], _Loaded | Iterable[_Loaded]], items: Iterable[T], *, schema: Mapping[str, Any]
) -> pl.LazyFrame:
    """A LazyFrame of the frames `fn(item)`, in the order of `items`. Plain Polars can run it too.

    Each item is loaded by one rank, once a query. Ranks compare `items`, and `fn` as they do a UDF.

    Args:
        fn: Returns an item's rows as a frame, or yields them as several.
        items: Such as paths or ranges of keys. They are read into a tuple at once, and each rank
            loads an equal number of consecutive ones.
        schema: The columns and types of every frame.
    """
    if not callable(fn):
        raise TypeError(f"from_map takes a function of one item, not {type(fn).__name__}")
    if isinstance(items, str | bytes | pl.DataFrame | pl.LazyFrame) or not isinstance(
        items, Iterable
    ):
        raise TypeError(
            f"from_map takes a list or another iterable of items, not {type(items).__name__}"
        )
    checked = declared_schema(schema, "from_map")
    return read_once(register_io_source(ItemLoader(fn, tuple(items), checked), schema=checked))


def read_once(source: pl.LazyFrame) -> pl.LazyFrame:
    """Polars reads a source anew for each use, and drops a cache if their filters differ.

    A row index keeps filters from the cache, and lets slices and projections through.
    """
    return source.cache().with_row_index(FILTER_BARRIER).drop(FILTER_BARRIER, strict=False)


class ItemLoader:
    """The user's function and items. Polars calls it for all items, and a rank loads its own."""

    def __init__(self, fn: Callable[[Any], Any], items: tuple[Any, ...], schema: pl.Schema) -> None:
        # Under these names, `fn` is found and compared as any wrapped UDF is.
        self.__wrapped__ = fn
        self.__qualname__ = str(getattr(fn, "__qualname__", type(fn).__qualname__))
        self.items = items
        self._schema = dict(schema)
        # A worker tells its driver here that the query cannot be run again unnoticed.
        self.announce: Callable[[], object] | None = None

    @property
    def name(self) -> str:
        return escaped(self.__qualname__)

    def __call__(
        self, columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _size: object
    ) -> Iterator[pl.DataFrame]:
        with closing(self.load(range(len(self.items)))) as batches:
            for batch in batches:
                rows = batch if limit is None else batch.head(limit)
                rows = rows if predicate is None else rows.filter(predicate)
                yield frame_of(map(rows.get_column, columns)) if columns else rows
                if limit is not None and (limit := limit - batch.height) <= 0:
                    return

    def load(self, positions: range) -> Generator[pl.DataFrame]:
        """The frames of these items, each loaded when it is asked for. Some may be empty."""
        if positions and self.announce is not None:
            self.announce()
        yield from on_one_thread(self._frames(positions))

    def _frames(self, positions: range) -> Generator[pl.DataFrame]:
        for position in positions:
            item = self.items[position]
            origin = f"the function {self.name} of from_map, for {item_name(position, item)}"
            for result in self._results(item, origin):
                yield with_schema(result, self._schema, f"{origin},")

    def _results(self, item: object, origin: str) -> Iterator[object]:
        try:
            result = self.__wrapped__(item)
            for each in result if isinstance(result, Iterator | list | tuple) else [result]:
                yield each.collect(engine="streaming") if isinstance(each, pl.LazyFrame) else each
        except Exception as error:
            error.add_note(f"It comes from {origin}.")
            raise


def item_loader_in(objects: Iterable[Any]) -> ItemLoader | None:
    """Among a plan's Python objects, as Polars has wrapped them."""
    layers = (layer for each in objects for layer in wrapped(each))
    return next((each for each in layers if isinstance(each, ItemLoader)), None)
