PYTHON ?= python$(file < .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
PIP ?= $(BIN)/pip

.PHONY: install bytecode demo test faults speed lint types kafka kafka-install

install: $(VENV)/compiled

$(VENV)/installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --quiet --constraint constraints.txt --editable '.[dev]'
	@# Its own requirements would hold NumPy back, and tests must run on the one that users get.
	$(PIP) install --quiet --constraint constraints.txt --no-deps scipy-stubs
	touch $@

$(VENV)/compiled: $(VENV)/installed
	@echo 'Compiling the model, which takes about a minute.'
	@$(BIN)/python -c 'from banditstream.engine.warm_up import compile_kernels; compile_kernels()'
	touch $@

# Compiles what the tests import once, and not in each process of `make test`, which reports errors.
bytecode: $(VENV)/installed
	-$(BIN)/pytest --collect-only >/dev/null

demo: install
	$(BIN)/banditstream demo

# More processes than cores, for the reasons in tests/scheduling.py.
test: install
	$(BIN)/pytest --numprocesses 6 $(FLAGS)

faults: install
	PYTHONPATH=deploy/kafka $(BIN)/python tests/harness.py $(FLAGS)

# PEERS is the Python of the environment in benchmarks/README.md.
PEERS ?= $(BIN)/python
speed: install
	PYTHONPATH=tests:deploy/kafka $(PEERS) -m benchmarks.speed $(FLAGS)

lint: types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: $(VENV)/installed
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

kafka:
	$(PYTHON) deploy/kafka/broker.py

# Downloads Kafka, and prepares it to start faster.
kafka-install:
	PYTHONPATH=deploy/kafka $(PYTHON) -c 'import broker; broker.write_class_archive()'
