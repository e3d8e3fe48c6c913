"""Notes where a query's time goes on one rank. `engine/profiling/` collects and shows it."""
