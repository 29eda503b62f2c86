# Each target makes its own virtual environment under .venv/, with the versions in
# requirements.lock. PYTHON chooses the interpreter, and with it jax: the oldest that jtrain
# supports on Python 3.11, and the newest that flax supports on later ones.
PYTHON ?= python3
TAG := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
DEMO := .venv/demo-$(TAG)
DEV := .venv/dev-$(TAG)
BENCH := .venv/bench-$(TAG)
INSTALL := -m pip install -q --no-compile -c requirements.lock
# Modules are compiled when they are first imported, and the result must be kept.
unexport PYTHONDONTWRITEBYTECODE
# These environments have XLA's GPU compiler but not CUDA's libraries, which JAX would look for.
export JAX_PLATFORMS ?= cpu

.PHONY: demo test lint docs bench notebooks dev peers lock

demo: $(DEMO)/ready
	$(DEMO)/bin/python -m jtrain $(ARGS)

test: dev
	$(DEV)/bin/python -m pytest -q -n 2 --dist worksteal $(ARGS)

lint: dev
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy

# Builds the manual into site/. A broken link fails it.
docs: dev
	PATH="$(abspath $(DEV))/bin:$$PATH" mkdocs build

bench: $(BENCH)/ready
	$(BENCH)/bin/python -m benchmarks $(ARGS)

# Runs the notebooks, and stores their outputs in them.
notebooks: dev
	for path in notebooks/*.ipynb; do $(DEV)/bin/python -c "from nbclient import execute; \
		from nbformat import read, write; \
		write(execute(read('$$path', 4), record_timing=False), '$$path')" || exit 1; done

dev: $(DEV)/ready

# PyTorch is large, so the tests that compare with it are skipped unless it is added.
peers: dev
	$(DEV)/bin/python $(INSTALL) torch transformers

# Renews the lock, for all platforms and Python versions. PyTorch stays at the release that the
# figures in docs/speed.md were measured with.
lock:
	$(PYTHON) -m venv .venv/lock
	.venv/lock/bin/python -m pip install -q --upgrade uv
	echo 'torch==2.13.0' | .venv/lock/bin/uv pip compile -q pyproject.toml --all-extras --constraints - \
		--universal --python-version 3.11 --upgrade --no-annotate \
		--custom-compile-command 'make lock' --output-file requirements.lock

.venv/%-$(TAG)/ready: pyproject.toml requirements.lock
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) -e ".[$*]"
	touch $@
