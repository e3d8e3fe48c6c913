"""A running query's context on one rank: its partitions, exchanges and metrics."""
