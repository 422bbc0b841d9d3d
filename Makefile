# Needs only Python 3.15+ and make. Everything is installed into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal --quiet

.PHONY: demo test test-long test-slurm lint bench figures docs

demo: $(VENV)/installed
	$(BIN)/sgdsweep run sweeps/quickstart.toml
	$(BIN)/sgdsweep report data/quickstart.zarr --out data/quickstart.html

# Tests start many processes, each of which would compile the source where Python writes no bytecode.
test: $(VENV)/with-test
	$(BIN)/python -m compileall -q pipeline dashboards tests
	$(PYTEST) -m "not long"

test-long: $(VENV)/with-test
	$(PYTEST) -m long

# Needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
test-slurm: $(VENV)/with-slurm
	PYTHON=$(abspath $(BIN))/python tests/slurm/run.sh

lint: $(VENV)/with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/with-test
	$(BIN)/python -m benchmarks $(SECTIONS)

# Redraws the manual's pictures. SWEEPS="adam first" redraws only those of the gallery.
figures: $(VENV)/installed
	$(BIN)/python docs/figures.py $(SWEEPS)
ifndef SWEEPS
	$(BIN)/python docs/readme_figure.py
	$(BIN)/python docs/tutorials.py
endif

# Writes the site to build/docs/index.html. Any warning, such as a broken link, fails the build.
docs: $(VENV)/with-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

$(VENV)/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Python 3.15+ is needed: make PYTHON=python3.15")'
	$(BIN)/python -c 'import pip, sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || $(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/with-%: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
