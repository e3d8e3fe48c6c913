PYTHON ?= python3
# The Polars line to work with: 2 or 1. Each has a lock file and an environment of its own.
POLARS ?= 2
VENV := .venv-polars$(POLARS)
READY := $(VENV)/.ready
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: setup demo test lint bench lock

setup: $(READY)

$(READY): requirements/polars$(POLARS).lock pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-deps --requirement $<
	$(VENV)/bin/pip install --quiet --no-deps --editable .
	touch $@

test: $(READY)
	$(VENV)/bin/pytest --numprocesses 2 $(ARGS)

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

demo: $(READY)
	data=$$($(VENV)/bin/python -m benchmarks.tpch.data 0.1) && \
	  $(VENV)/bin/mpirun -n 2 $(VENV)/bin/python examples/demo.py "$$data"

SCALE ?= 1
RANKS ?= 2
bench: $(READY)
	$(VENV)/bin/python -m benchmarks.tpch --scale $(SCALE) --ranks $(RANKS) $(ARGS)

# Needs uv. Without --upgrade in ARGS, versions that are already locked stay.
COMPILE := uv pip compile --universal --python-version 3.11 --no-header --no-annotate --quiet
lock:
	for line in 1 2; do \
	  echo "polars==$$line.*" | $(COMPILE) pyproject.toml --extra mpich --extra ray --group dev \
	    --constraint - --output-file requirements/polars$$line.lock $(ARGS) || exit; \
	done
	for wanted in requirements/peers/*.in; do \
	  $(COMPILE) $$wanted --output-file $${wanted%.in}.lock $(ARGS) || exit; \
	done
