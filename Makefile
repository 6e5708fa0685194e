PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
BIN = $(VENV)/bin

.PHONY: install demo test faults lint benchmark gpu

install: $(VENV)/installed

demo: install
	$(BIN)/dimred demo

test: install
	$(BIN)/pytest -q -n 2 --dist loadgroup $(TESTS)

# Kills workers and drivers at random moments, for every method. It takes about ten minutes.
faults: install
	DIMRED_FAULT_ROUNDS=3 $(BIN)/pytest -q -s tests/jobs/test_faults.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install $(PEERS)/installed
	$(BIN)/pip install --quiet transformers
	$(BIN)/python benchmarks/run.py --peer-python $(PEERS)/bin/python $(CASES)

# Fails where there is no GPU, rather than skipping.
gpu: install
	DIMRED_REQUIRE_GPU=1 $(BIN)/pytest -q tests/nets/test_gpu.py
	$(BIN)/python benchmarks/run.py gpu gpu-1m

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The peers pin versions of their own, so they get their own environment.
$(PEERS)/installed: benchmarks/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	touch $@
