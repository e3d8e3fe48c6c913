"""Operation IDs, communicators and the transports under them."""
