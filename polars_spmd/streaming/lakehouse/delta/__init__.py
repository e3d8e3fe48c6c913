"""Delta Lake tables, through the `deltalake` package."""
