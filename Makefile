PYTHON ?= python3
# The Polars line to work with: 2 or 1. Each has a lock file and an environment of its own.
POLARS ?= 2
VENV := .venv-polars$(POLARS)
READY := $(VENV)/.ready
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# Packages are compiled on first use. Without the cache, every rank would compile them again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup setup-gpu setup-openmpi demo test test-crashes test-ray test-gpu test-torch test-postgres test-openmpi test-install lint bench lock

PYTEST := pytest --numprocesses 2 --dist worksteal

setup: $(READY)

$(READY): requirements/polars$(POLARS).lock pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-deps --no-compile --requirement $<
	$(VENV)/bin/pip install --quiet --no-deps --editable .
	touch $@

# These kill writers and ranks over and over, which takes minutes.
CRASHES := $(addprefix tests/streaming/storage/test_,crashes.py object_crashes.py signals.py) \
  tests/streaming/sinks/test_recovery.py tests/collectives/bootstrap/test_lost_ranks.py \
  $(addprefix tests/engine/remote/test_,recovery.py tables.py checkpoints.py) \
  tests/engine/cli/test_checkpoints.py tests/integration/kills

test: $(READY)
	$(VENV)/bin/$(PYTEST) $(addprefix --ignore=,$(CRASHES)) $(ARGS)

test-crashes: $(READY)
	$(VENV)/bin/$(PYTEST) $(CRASHES) $(ARGS)

# `test` runs these too, with the same settings but without the network namespace.
test-ray: $(READY)
	$(VENV)/bin/python -m benchmarks.peers.isolation \
	  $(VENV)/bin/pytest tests/engine/ray tests/engine/remote \
	  tests/collectives/algorithms/tensors/test_ray_group.py $(ARGS)

# Too large for the lock files. Without it, `make test` skips these tests.
test-torch: $(READY)
	$(VENV)/bin/pip install --quiet --no-compile torch==2.13.0
	$(VENV)/bin/pytest tests/collectives/algorithms/tensors tests/integration/training $(ARGS)

# The folder of PostgreSQL's server programs: Debian's if they are there, or else conda-forge's.
CONDA_POSTGRES := $(CURDIR)/.venv-postgres
POSTGRES ?= $(lastword $(CONDA_POSTGRES)/bin $(dir $(wildcard /usr/lib/postgresql/*/bin/initdb)))
$(CONDA_POSTGRES)/bin/initdb:
	micromamba create --quiet --yes --prefix $(CONDA_POSTGRES) --channel conda-forge postgresql

# The tests start a server of their own. `make test` skips them.
test-postgres: $(READY) $(POSTGRES:/=)/initdb
	SPMD_TEST_POSTGRES=$(POSTGRES) $(VENV)/bin/pytest tests/integration/test_postgres.py $(ARGS)

# cudf-polars holds Polars at 1.44, and is large. Most of its tests need no device.
GPU_VENV := .venv-gpu
$(GPU_VENV)/.ready: requirements/gpu.lock pyproject.toml
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/pip install --quiet --no-deps --no-compile --requirement $<
	$(GPU_VENV)/bin/pip install --quiet --no-deps --editable .
	touch $@

setup-gpu: $(GPU_VENV)/.ready

test-gpu: export PATH := $(CURDIR)/$(GPU_VENV)/bin:$(PATH)
test-gpu: $(GPU_VENV)/.ready
	$(GPU_VENV)/bin/$(PYTEST) tests/streaming/gpu tests/engine/cudf $(ARGS)

# Open MPI in place of MPICH. It keeps the PYTHON that it was first made with.
OPENMPI_VENV := $(VENV)-openmpi
$(OPENMPI_VENV)/.ready: requirements/polars$(POLARS).lock requirements/openmpi.lock pyproject.toml
	test -e $(OPENMPI_VENV)/bin/python || $(PYTHON) -m venv $(OPENMPI_VENV)
	grep -hv '^mpich==' $(filter %.lock,$^) > $(OPENMPI_VENV)/requirements.lock
	$(OPENMPI_VENV)/bin/pip install --quiet --no-deps --no-compile --requirement $(OPENMPI_VENV)/requirements.lock
	$(OPENMPI_VENV)/bin/pip install --quiet --no-deps --editable .
	touch $@

setup-openmpi: $(OPENMPI_VENV)/.ready

# What depends most on the MPI library. `-m mpi` is all that starts MPI ranks, and `tests` is all.
TESTS ?= -m mpi tests/integration/tpch/test_hosts.py tests/engine/process/test_hosts.py \
  tests/engine/cli tests/testing \
  tests/collectives/transports/test_conformance.py \
  $(addprefix tests/collectives/bootstrap/test_,launch.py lost_ranks.py) \
  tests/engine/host/test_interrupt_and_exit.py tests/streaming/sinks/test_mpi_ranks.py
# Probing for networks that are not there takes a second in every job.
test-openmpi: export OMPI_MCA_btl := self,sm,tcp
test-openmpi: export OMPI_MCA_pml := ob1
test-openmpi: export PATH := $(CURDIR)/$(OPENMPI_VENV)/bin:$(PATH)
test-openmpi: $(OPENMPI_VENV)/.ready
	$(OPENMPI_VENV)/bin/$(PYTEST) $(TESTS) $(ARGS)

test-install:
	tools/check_install.sh $(PYTHON)

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

demo: $(READY)
	data=$$($(VENV)/bin/python -m benchmarks.tpch.data 0.1) && \
	  $(VENV)/bin/polars-spmd run -n 2 examples/demo.py "$$data"

SCALE ?= 1
RANKS ?= 2
# With GPU=1 the ranks run on GPUs.
BENCH_VENV := $(if $(filter 1,$(GPU)),$(GPU_VENV),$(VENV))
bench: export PATH := $(CURDIR)/$(BENCH_VENV)/bin:$(PATH)
bench: $(BENCH_VENV)/.ready
	$(BENCH_VENV)/bin/python -m benchmarks.tpch --scale $(SCALE) --ranks $(RANKS) \
	  $(if $(filter 1,$(GPU)),--gpu) $(ARGS)

# Needs uv. Without --upgrade in ARGS, versions that are already locked stay.
COMPILE := uv pip compile --universal --python-version 3.11 --no-header --no-annotate --quiet
# CuPy asks for these large libraries, and loads them only for mathematics that nothing here does.
UNUSED := $(addprefix --no-emit-package nvidia-,cublas cufft curand cusolver cusparse)
lock:
	$(COMPILE) pyproject.toml --extra gpu --extra mpich --group test $(UNUSED) \
	  --output-file requirements/gpu.lock $(ARGS)
	for line in 1 2; do \
	  echo "polars==$$line.*" | $(COMPILE) pyproject.toml --extra mpich --extra ray --group dev \
	    --constraint - --output-file requirements/polars$$line.lock $(ARGS) || exit; \
	done
	echo openmpi | $(COMPILE) - --output-file requirements/openmpi.lock $(ARGS)
	for wanted in requirements/peers/*.in; do \
	  $(COMPILE) $$wanted --output-file $${wanted%.in}.lock $(ARGS) || exit; \
	done
