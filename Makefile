# Each target makes its own virtual environment under .venv/. PYTHON chooses the interpreter,
# and with it the newest jax that it can run.
PYTHON ?= python3
TAG := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
DEMO := .venv/demo-$(TAG)
DEV := .venv/dev-$(TAG)
BENCH := .venv/bench-$(TAG)
TORCH := torch==2.13.0

.PHONY: demo test lint bench notebooks dev peers

demo: $(DEMO)/ready
	$(DEMO)/bin/python -m jtrain $(ARGS)

test: dev
	$(DEV)/bin/python -m pytest -q $(ARGS)

lint: dev
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy

bench: $(BENCH)/ready
	$(BENCH)/bin/python -m benchmarks $(ARGS)

# Runs the notebooks, and stores their outputs in them.
notebooks: dev
	PATH="$(abspath $(DEV))/bin:$$PATH" jupyter execute --inplace --NotebookClient.record_timing=False notebooks/*.ipynb

dev: $(DEV)/ready

# PyTorch is large, so the tests that compare with it are skipped unless it is added.
peers: dev
	$(DEV)/bin/python -m pip install -q $(TORCH)

.venv/%-$(TAG)/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e ".[$*]" $(if $(filter bench,$*),$(TORCH))
	touch $@
