"""Finds the programs that were installed beside this interpreter."""

import os
import shutil
import sysconfig


def find_program(name: str) -> str:
    """Look in this interpreter's environment first, as it need not be activated, then on PATH."""
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    program = shutil.which(name, path=os.pathsep.join(folders))
    if program is None:
        raise FileNotFoundError(f"{name} is not installed; `make setup` installs it.")
    return program
