# Each target sets up what it needs in $(VENV). PyTorch and Triton are reused if $(PYTHON) already has them.
# With SETUP=no nothing is installed, and the environments are used as they are.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= auto
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n $(WORKERS) --maxprocesses 16 --dist worksteal
needs = $(if $(filter no,$(SETUP)),,$1)

# Without cached bytecode, each of the hundreds of processes that the tests start would compile PyTorch's source anew.
unexport PYTHONDONTWRITEBYTECODE

# An op of each engine and kernel family. `make check OPS="softmax or conv"` takes others.
OPS ?= add or gelu or sum or argmax or softmax or cumsum or sort or histc or mm or index_add or layer_norm or cat \
	or nll_loss or fused_norm or scaled_dot_product_flash_attention
SAMPLE = --quick tests/ops/test_accuracy.py -k test_matches_stock -m "$(OPS)"

.PHONY: demo check test test-all suite other-paths style lint cross-compile check-install
.PHONY: ci ci-suite ci-newest ci-hopper ci-oldest

demo: $(call needs,$(VENV)/installed-interpreter)
	$(BIN)/flag-gems demo

# For use while editing.
check: style
	$(PYTEST) tests/test_structure.py tests/runtime/test_private_api.py tests/runtime/test_selection.py
	$(PYTEST) $(SAMPLE)
	$(BIN)/python tools/cross_compile.py --hot --target sm_90

test: lint cross-compile check-install suite other-paths

test-all: $(call needs,$(VENV)/installed-test)
	$(PYTEST)

# On the GPU if there is one, else in the interpreter.
suite: $(call needs,$(VENV)/installed-test)
	$(PYTEST) --quick --durations 15

# The native replay and Hopper's kernels, which the suite leaves out in the interpreter.
# Attention leaves its seeds unwritten, as stock does, and only the Python replay fills them the same way each time.
other-paths: $(call needs,$(VENV)/installed-test)
	GEMS_LAUNCHER=native $(PYTEST) --quick tests/runtime/test_replay.py tests/runtime/test_switch.py tests/test_llama.py \
		tests/verification/test_workload.py::test_the_run_is_undisturbed_and_raises_no_false_alarm
	GEMS_VENDOR=interpreter ARCH=hopper GEMS_LAUNCHER=native $(PYTEST) --quick tests/ops/test_accuracy.py --dtypes bfloat16 \
		-m "matmul or foreach or sampling or indexing or movement"
	GEMS_VENDOR=interpreter ARCH=hopper $(PYTEST) --quick tests/ops/test_accuracy.py --dtypes bfloat16 -m attention

style: $(call needs,$(VENV)/installed-test $(VENV)/installed-lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python tools/ops_table.py --check

lint: style
	$(BIN)/python tools/typecheck.py

cross-compile: $(call needs,$(VENV)/installed-test)
	$(BIN)/python tools/cross_compile.py

check-install: $(call needs,$(VENV)/installed-test)
	$(BIN)/python tools/check_install.py

$(BIN)/python:
	$(PYTHON) -m venv --system-site-packages $(VENV)

# A CPU build of PyTorch comes without Triton. Any other has its own, which must stay.
$(VENV)/installed-%: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	$(BIN)/python -c "import triton" 2>/dev/null || $(BIN)/python -m pip install -q triton
	touch $@

# CI: `test` on the newest stack, and short checks on the oldest. .ci/stacks has the versions.
STACKS ?= .venvs
NEWEST ?= $(STACKS)/newest
HOPPER ?= $(STACKS)/hopper
OLDEST ?= $(STACKS)/oldest
TRITONS ?= $(STACKS)/tritons
UV = $(STACKS)/uv/bin/uv
with_triton = PYTHONPATH=$(abspath $(TRITONS))/triton-$1 $(OLDEST)/bin/python

# The suite takes longest, so it starts first, and the rest runs beside it.
ci: ci-suite ci-oldest ci-hopper ci-newest

ci-suite: $(call needs,$(NEWEST)/stack-newest)
	$(MAKE) suite VENV=$(NEWEST) SETUP=no

# A second pytest worker would collect every test again, and has no core to run on.
ci-newest: $(call needs,$(NEWEST)/stack-newest)
	$(MAKE) lint other-paths check-install cross-compile VENV=$(NEWEST) SETUP=no WORKERS=0

ci-hopper: $(call needs,$(HOPPER)/stack-hopper)
	mkdir -p build
	$(HOPPER)/bin/python tools/precompiled.py build build/hopper.zip
	GEMS_LAUNCHER=native $(HOPPER)/bin/python -m pytest -q --quick \
		tests/runtime/test_private_api.py tests/runtime/test_native.py tests/runtime/test_replay.py

# The wheel of Triton 3.3 has no linker for AMD GPUs.
ci-oldest: $(call needs,$(OLDEST)/stack-oldest $(TRITONS)/triton-3.3.1 $(TRITONS)/triton-3.4.0)
	$(call with_triton,3.3.1) -m pytest -q $(SAMPLE) --dtypes float32
	$(call with_triton,3.3.1) tools/cross_compile.py --target sm_80 --frontend
	$(call with_triton,3.3.1) tools/cross_compile.py --target sm_80 --hot
	$(call with_triton,3.4.0) tools/cross_compile.py --target sm_80 --hot
	$(OLDEST)/bin/python tools/cross_compile.py --target sm_80,gfx942 --hot

# uv unpacks in parallel, and leaves bytecode to the first import: pip would compile far more than is ever imported.
$(UV):
	$(PYTHON) -m venv $(STACKS)/uv
	$(STACKS)/uv/bin/python -m pip install -q uv

$(NEWEST)/stack-newest: EXTRAS = test,lint
$(HOPPER)/stack-hopper $(OLDEST)/stack-oldest: EXTRAS = verify
$(NEWEST)/stack-newest $(HOPPER)/stack-hopper $(OLDEST)/stack-oldest: pyproject.toml setup.py $(wildcard .ci/stacks/*) | $(UV)
	$(UV) venv -q --allow-existing --python $(STACKS)/uv/bin/python $(@D)
	$(UV) pip install -q --python $(@D) -r .ci/stacks/$(@F:stack-%=%).txt pip pytest hypothesis
	flock setup.py $(UV) pip install -q --python $(@D) -r .ci/stacks/$(@F:stack-%=%).txt -e ".[$(EXTRAS)]"
	touch $@

$(TRITONS)/triton-%: | $(UV)
	$(UV) pip install -q --python $(STACKS)/uv --no-deps --target $@ triton==$*
