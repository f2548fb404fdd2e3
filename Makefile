PYTHON ?= python3
# Pinned for these environments alone; the package admits a wide range.
PINS := torch==2.13.0
# Every lower bound that the package and its two extras for users declare.
OLDEST = $(shell sed -n '/^dependencies/,/^pandas/p' pyproject.toml | grep -o '[a-z0-9-]*>=[0-9.]*' | tr '>' '=')
# The newest Python on the PATH or under pyenv.
NEWEST_PYTHON ?= $(shell for python in $$(which -a python3 $$(seq -f python3.%g 11 20)) \
	$$(pyenv root 2>/dev/null)/versions/*/bin/python3; do \
	$$python -c 'import sys; print(sys.hexversion, sys.executable)' 2>/dev/null; \
	done | sort -n | tail -n 1 | cut -d ' ' -f 2-)
BIN := .venv/bin
# Packages are installed uncompiled, so without a cache every process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE
# Idle OpenMP and OpenBLAS threads spin by default, and would starve the other test worker.
# Each worker takes a run of neighbouring tests, which share their training, then helps the other.
PYTEST = OMP_WAIT_POLICY=PASSIVE OPENBLAS_THREAD_TIMEOUT=4 $(<D)/bin/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-engines setup test-oldest test-newest test-frameworks benchmarks validation

demo: .venv/demo.done
	$(BIN)/flwr-nmi demo

test: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy flwr_nmi benchmarks examples/legacy.py examples/quickstart examples/scikit-learn
	$(PYTEST) -m "not engine"

# Those that start Ray, a SuperLink, a tracker or a browser.
test-engines: .venv/dev.done
	$(PYTEST) -m engine

setup: .venv/dev.done

# ONLY may name the tests to run, such as tests/log.
test-oldest test-newest: test-%: .venv-%/test.done
	$(PYTEST) -m "not engine" $(ONLY)

# Keras and JAX, which are too large to install for every test run.
test-frameworks: .venv/frameworks.done
	$(PYTEST) tests/frameworks/*.py

benchmarks: .venv/benchmarks.done
	for name in speed speedups background scaling overheads metrics views example; do $(BIN)/python -m benchmarks.$$name || exit; done

validation: .venv/benchmarks.done
	$(BIN)/python -m benchmarks.validation
	$(BIN)/python -m benchmarks.quarantine

.venv/demo.done: EXTRAS := report
.venv/dev.done: EXTRAS := dev
.venv/frameworks.done: EXTRAS := dev,frameworks
.venv/benchmarks.done: EXTRAS := dev,benchmarks
.venv-oldest/test.done .venv-newest/test.done: EXTRAS := test
.venv-oldest/test.done: PINS = $(OLDEST)
.venv-newest/test.done: PINS := --upgrade --upgrade-strategy eager
.venv-newest/test.done: PYTHON = $(NEWEST_PYTHON)
.venv/demo.done .venv/dev.done .venv/frameworks.done .venv/benchmarks.done .venv-oldest/test.done .venv-newest/test.done: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile $(PINS) --editable ".[$(EXTRAS)]"
	touch $@
