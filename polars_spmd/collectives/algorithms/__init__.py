"""All-to-all, gathers and reductions, built on the protocol's streams."""
