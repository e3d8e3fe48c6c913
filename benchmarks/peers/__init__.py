"""TPC-H on other engines. A module named `on_*` runs in that peer's own environment."""
