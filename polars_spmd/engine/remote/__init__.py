"""One driver that runs queries on remote workers. A `Backend` starts and calls them."""
