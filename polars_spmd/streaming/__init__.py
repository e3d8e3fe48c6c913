"""From a LazyFrame to fragments and exchanges, and their execution."""
