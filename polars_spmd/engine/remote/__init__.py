"""One driver with remote workers, whatever starts them."""
