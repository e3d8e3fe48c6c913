"""`ProcessEngine`: one driver, whose workers are processes that it starts itself."""
