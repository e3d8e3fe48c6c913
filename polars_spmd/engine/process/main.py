"""The program of a `ProcessEngine`'s workers and of their keepers on other hosts.

It is run by its path, so that it can set up the process before the package is imported.
"""

import gc
import json
import os
import sys
from types import ModuleType

# Holds what a process needs to reach its driver. Other users can read a command line, but not this.
SETTINGS = "_POLARS_SPMD_DRIVER"


def _main() -> None:
    settings = json.loads(os.environ.pop(SETTINGS))
    if sys.argv[1] == "keeper":
        # Without running `__init__`: a keeper needs no Polars, nor the memory that it takes.
        package = sys.modules["polars_spmd"] = ModuleType("polars_spmd")
        package.__path__ = [os.path.dirname(os.path.dirname(os.path.dirname(__file__)))]
        from polars_spmd.engine.process.keeper import keep

        keep(settings)
        return
    sys.path[:] = settings["import_path"]
    gc.disable()  # Importing makes many objects, and no garbage.
    from polars_spmd.engine.process.server import serve

    gc.freeze()
    gc.enable()
    serve(settings)


if __name__ == "__main__":
    _main()
