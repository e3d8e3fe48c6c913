import polars as pl
import pytest

from polars_spmd.common.dtypes import has_categories, inner_dtypes, nested_types, with_inner

WRAPPERS = {
    "list": pl.List,
    "array": lambda inner: pl.Array(inner, 2),
    "struct": lambda inner: pl.Struct({"a": pl.Int8(), "b": inner}),
    "extension": lambda inner: pl.Extension("test.wrapper", inner, "metadata"),
}
if hasattr(pl, "Map"):
    WRAPPERS["map key"] = lambda inner: pl.Map(inner, pl.Int8())
    WRAPPERS["map value"] = lambda inner: pl.Map(pl.Int8(), inner)

each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@each_wrapper
def test_a_categorical_is_found_at_any_depth(wrap):
    for dtype in wrap(pl.Categorical()), pl.List(wrap(pl.Categorical())):
        assert has_categories(dtype)
        assert pl.Categorical() in nested_types(dtype)
    assert not has_categories(wrap(pl.String()))


@each_wrapper
def test_a_dtype_is_rebuilt_around_other_inner_types(wrap):
    assert with_inner(wrap(pl.Date()), inner_dtypes(wrap(pl.String()))) == wrap(pl.String())
