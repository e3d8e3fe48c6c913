"""`python -m polars_spmd` is the `polars-spmd` command."""

import sys

from polars_spmd.engine.cli import main

if __name__ == "__main__":
    sys.exit(main())
