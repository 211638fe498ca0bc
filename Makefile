# Each target sets up what it needs in $(VENV), at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses 4

.PHONY: demo test test-emulated lint docs resolve benchmark performance

demo: $(VENV)/installed-demos
	$(BIN)/python demos/transfer_learning.py $(ARGS)

# The emulator runs Triton's conformance tests too, so they need not run twice.
test: $(VENV)/installed-test
	if $(BIN)/python tests/emulated_gpus/build.py; \
	then $(PYTEST) -k "not (triton and test_conformance)" $(ARGS) && $(MAKE) test-emulated; \
	else $(PYTEST) $(ARGS); fi

# pytest's status is 5 if ARGS selects none of these tests.
test-emulated: $(VENV)/installed-test
	$(PYTEST) -p emulated_gpus -m gpu $(ARGS) || test $$? = 5 -a -n "$(ARGS)"

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: $(VENV)/installed-docs
	$(BIN)/zensical build --clean --strict

resolve: $(VENV)/installed-test
	.ci/resolve $(BIN)/uv $(VENV)/resolved

benchmark: $(VENV)/installed-benchmark
	$(BIN)/python benchmarks/run.py $(ARGS)

# Measures all the tables of the README and docs/performance.md again, which takes over an hour.
performance: $(VENV)/installed-benchmark
	mkdir -p results
	$(BIN)/qtorch check  # which compiles every kernel, so that no first call pays for that
	$(BIN)/python benchmarks/run.py main matrices molecules hundreds networks lattices noise dynamics interfaces everyday changing \
		headline --network --timeout 100 > results/kinds.md
	$(BIN)/python benchmarks/run.py circuits scaling --peers TensorCircuit-NG Lightning \
		--timeout 30 --plot docs/scaling.png > results/circuits.md
	for name in startup chooser sharded machine_code; do $(BIN)/python benchmarks/$$name.py > results/$$name.md || exit; done
	cd results && $(abspath $(BIN))/python ../benchmarks/report.py kinds.md circuits.md startup.md chooser.md sharded.md machine_code.md

$(VENV)/installed-%: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[$*]"
	# On all cores, which pip does not use. Some packages ship files that do not compile.
	$(BIN)/python -m compileall -qq -j0 -x '/tests?/|/transformers/models/' $(VENV) || true
	touch $@
