# Each target builds .venv first, if it is missing or older than pyproject.toml.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
ARGS ?=

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# The workers share the cores, so an idle OpenMP thread must sleep and not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal --durations 20

.PHONY: run test test-slow test-all test-sweep lint check audit audit-sample test-versions test-wheel install

run: $(INSTALLED)
	$(BIN)/python -m tilewright train mnist $(ARGS)

test: $(INSTALLED)
	$(PYTEST) --sample -m 'not slow' $(ARGS)

test-slow: $(INSTALLED)
	$(PYTEST) --sample -m slow $(ARGS)

test-all: test test-slow

# Every test, with every combination of dtype, layout and tile.
test-sweep: $(INSTALLED)
	$(PYTEST) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: $(INSTALLED)
	$(BIN)/python -m tilewright check $(ARGS)

audit: $(INSTALLED)
	$(BIN)/python -m tilewright audit $(ARGS)

# Every kernel for a card of each maker. NVIDIA's other cards differ most in their matrix kernels, so they get those.
audit-sample: $(INSTALLED)
	$(BIN)/python -m tilewright audit --target sm_90 --target gfx942
	$(BIN)/python -m tilewright audit --target sm_80 --target sm_89 --target sm_100 \
		gemm grouped_mm linear conv attention sparse_attention sparse_conv

# The one target that builds nothing, as a borrowed machine may have no network. Without .venv it runs $(PYTHON).
OUT ?= gpu-report
.PHONY: gpu-report
gpu-report:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m tilewright gpu-report --out '$(OUT)' $(ARGS)

# The interpreter of Triton 3.6 needs a numpy below 2.4.
test-versions: test-wheel
	.ci/with-triton triton numpy
	.ci/with-triton 'triton==3.6.*' 'numpy<2.4'

test-wheel:
	PYTHON=$(PYTHON) .ci/from-wheel

install: $(INSTALLED)

# pip's script is the last thing that venv writes, so a half-made environment is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tilewright needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --editable '.[dev]'
	touch $@
