PYTHON ?= python3
# Pinned for these environments alone; the package admits a wide range.
TORCH := torch==2.13.0
OLDEST_FLWR := flwr==1.22.0
BIN := .venv/bin
# Packages are installed uncompiled, so without a cache every process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test setup test-oldest benchmarks validation

demo: .venv/demo.done
	$(BIN)/flwr-nmi demo

# Idle OpenMP threads spin by default, and would starve the other test worker.
test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy flwr_nmi benchmarks examples/legacy.py examples/quickstart/quickstart
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile

setup: .venv/dev.done

test-oldest: .venv-oldest/test.done
	.venv-oldest/bin/pytest -m "not engine"

benchmarks: .venv/benchmarks.done
	for name in speed scaling overheads metrics views example; do $(BIN)/python -m benchmarks.$$name || exit; done

validation: .venv/benchmarks.done
	$(BIN)/python -m benchmarks.validation
	$(BIN)/python -m benchmarks.quarantine

.venv/demo.done: EXTRAS := report
.venv/dev.done: EXTRAS := dev
.venv/benchmarks.done: EXTRAS := dev,benchmarks
.venv-oldest/test.done: EXTRAS := test
.venv-oldest/test.done: PINS := $(OLDEST_FLWR)
.venv/demo.done .venv/dev.done .venv/benchmarks.done .venv-oldest/test.done: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile $(TORCH) $(PINS) --editable ".[$(EXTRAS)]"
	touch $@
