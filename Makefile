# Each target sets up all that it needs in $(VENV). PyTorch and Triton are reused if $(PYTHON) already has them.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 16

.PHONY: demo test test-all lint cross-compile check-install

demo: $(VENV)/installed-interpreter
	$(BIN)/flag-gems demo

# On the GPU if there is one, else in the interpreter. Then the launcher and the kernels that this left out.
# Attention leaves its seeds unwritten, as stock does, and only the Python replay fills them the same way each time.
test: $(VENV)/installed-test lint cross-compile check-install
	$(PYTEST) --quick
	GEMS_LAUNCHER=native $(PYTEST) --quick tests/runtime/test_replay.py tests/runtime/test_switch.py tests/test_llama.py \
		tests/verification/test_workload.py::test_the_run_is_undisturbed_and_raises_no_false_alarm
	GEMS_VENDOR=interpreter ARCH=hopper GEMS_LAUNCHER=native $(PYTEST) --quick tests/ops/test_accuracy.py --dtypes bfloat16 \
		-m "products or foreach or sampling or indexing or movement"
	GEMS_VENDOR=interpreter ARCH=hopper $(PYTEST) --quick tests/ops/test_accuracy.py --dtypes bfloat16 -m attention

test-all: $(VENV)/installed-test
	$(PYTEST)

lint: $(VENV)/installed-test $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python tools/typecheck.py
	$(BIN)/python tools/ops_table.py --check

cross-compile: $(VENV)/installed-test
	$(BIN)/python tools/cross_compile.py

check-install: $(VENV)/installed-test
	$(BIN)/python tools/check_install.py

$(BIN)/python:
	$(PYTHON) -m venv --system-site-packages $(VENV)

$(VENV)/installed-%: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
