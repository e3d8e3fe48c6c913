#!/usr/bin/env bash
# Installs the project as a user would, into empty environments that are never activated.
# usage: check_install.sh [PYTHON]    The install from git takes the last commit.
set -euo pipefail
python=${1:-python3}
project=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

install() {
  "$1/bin/pip" install --quiet --disable-pip-version-check --no-compile \
    --constraint "$project/requirements/polars2.lock" "$2"
}

# usage: expect STATUS TEXT COMMAND...
expect() {
  local status=0 output
  output=$(PATH=/usr/bin:/bin "${@:3}" 2>&1) || status=$?
  if [[ $status != "$1" || $output != *"$2"* ]]; then
    printf '%s\nended with %s; expected %s and "%s"\n%s\n' "${*:3}" "$status" "$1" "$2" "$output"
    exit 1
  fi
  echo "ok: ${*:3}"
}

expect_mpi_to_work() {
  expect 0 "GB/s within a host" "$1/bin/polars-spmd" doctor
  expect 0 "3 ranks sum to 6" "$1/bin/polars-spmd" run -n 3 job.py
}

"$python" -m venv "$scratch/wheel"
"$python" -m venv "$scratch/git"
cd "$scratch"
cat >job.py <<'PYTHON'
import sys

import polars as pl
import polars_spmd as spmd

def job(comm=None):
    with spmd.SPMDEngine(comm) as engine:
        rows = engine.partitioned(pl.DataFrame({"n": [engine.rank + 1]}))
        print(f"{engine.size} ranks sum to {rows.sum().collect(engine=engine).item()}")

spmd.run_threads(job, 3) if "threads" in sys.argv else job()
PYTHON

wheel/bin/pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist "$project"
built=file://$(echo "$scratch"/dist/*.whl)

install wheel "polars-spmd @ $built"
awk '/^```python/ { on = 1; next } on && /^```/ { exit } on' "$project/README.md" >readme.py
expect 0 "shape: (100_000, 2)" wheel/bin/python readme.py
echo 'import polars as pl; print(pl.LazyFrame({"a": [1, 2]}).sum().collect().item())' >plain.py
expect 0 "result to the driver" wheel/bin/polars-spmd run --driver --always-distribute --explain plain.py
expect 0 "1 ranks sum to 1" wheel/bin/python job.py
expect 0 "3 ranks sum to 6" wheel/bin/python job.py threads
expect 0 "polars-spmd[mpich]" wheel/bin/polars-spmd doctor
expect 2 "polars-spmd[mpich]" wheel/bin/polars-spmd run -n 3 job.py
expect 1 "polars-spmd[mpi]" env OMPI_COMM_WORLD_SIZE=3 wheel/bin/python -c \
  "import polars_spmd as spmd
try: spmd.SPMDEngine()
except spmd.SPMDError as error: raise SystemExit(error)"

install wheel "polars-spmd[mpich] @ $built"
expect_mpi_to_work wheel

# Older versions of pip refuse a git URL without a host.
install git "polars-spmd[mpich] @ git+file://localhost$project"
expect_mpi_to_work git
