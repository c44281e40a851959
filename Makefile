# Everything is installed into virtual environments; a fresh machine needs only Python 3.11 or later and make.
PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV ?= .venv
BIN := $(VENV)/bin
# PyTorch has an environment of its own, so that `make test` never finds it and stays quick.
TORCH_VENV ?= $(VENV)-torch
TORCH_PACKAGES := torch==2.13.0 'transformers>=5.27,<5.28' 'accelerate>=1.16,<1.17'
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal
INSTALL := -m pip install -q --disable-pip-version-check

# The tests start hundreds of processes, and without bytecode each would compile ptxgen anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-torch test-full lint golden golden-diff sanitize clean

## Emit a kernel and verify it: on the GPU if there is one, else in the simulator.
demo: $(VENV)/.installed
	$(BIN)/ptxgen emit q4k-gemv --k 4096 --n 256 -o build/q4k_gemv.ptx
	@head -n 24 build/q4k_gemv.ptx; echo "    ... the rest is in build/q4k_gemv.ptx"; echo
	$(BIN)/ptxgen verify q4k-gemv --k 4096 --n 256

## Lint, and the tests that need no PyTorch. Those that need a GPU are skipped without one. CI runs this.
test: lint
	$(BIN)/python $(PYTEST)

## The tests that need PyTorch or transformers, on the CPU and with no model downloaded. CI runs this too.
test-torch: $(TORCH_VENV)/.installed-torch
	HF_HUB_OFFLINE=1 $(TORCH_VENV)/bin/python $(PYTEST) -m 'torch and not gpu'

## Every test, with the sweeps: every variant on every target, and every way to install.
test-full: lint $(TORCH_VENV)/.installed-torch
	$(TORCH_VENV)/bin/python $(PYTEST) -m ''

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

## Refresh the snapshots in tests/golden/, and the manual's generated pages and chart.
## ONLY="Gemm sm_90a" keeps to the digests of the cases that have those words in their names.
golden: $(VENV)/.installed
	$(BIN)/python -m tests.snapshots $(ONLY)
	$(BIN)/python docs/make_reference.py
	$(BIN)/python docs/make_builder_reference.py
	$(BIN)/python docs/make_chart.py

## Show which cases emit other instructions than at the commit AGAINST, and how.
AGAINST ?= HEAD
golden-diff: $(VENV)/.installed
	@$(BIN)/python -m tests.golden_diff $(AGAINST) $(ONLY)

## Run every variant and the rings' tests under NVIDIA's compute-sanitizer, side by side with `make -j`.
## It needs a GPU and the CUDA toolkit. docs/design/testing.md says why racecheck gets other arguments.
SANITIZERS ?= memcheck synccheck racecheck
SANITIZED := sm_75 sm_80 native matmul attention moe
sanitize: $(foreach part,$(SANITIZED),$(SANITIZERS:%=sanitize/$(part)/%))

SANITIZER = compute-sanitizer --tool $(@F) --error-exitcode 1 $(BIN)/python
IS_RACECHECK = $(filter racecheck,$(@F))
SANITIZED_PYTEST = $(SANITIZER) -m pytest -q -m gpu -p no:cacheprovider $(if $(IS_RACECHECK),-p tests.every_lane)

sanitize/matmul/%: $(VENV)/.installed-test
	$(SANITIZED_PYTEST) $(addprefix tests/unit/matmul/test_,gemm.py quantized.py mixed_small_m.py gemv.py) \
		-k 'every_kind or real_weights or small_m$(if $(IS_RACECHECK),, or any_alignment)'

sanitize/attention/%: $(VENV)/.installed-test
	$(SANITIZED_PYTEST) tests/unit/attention/test_serving.py

sanitize/moe/%: $(VENV)/.installed-test
	$(SANITIZED_PYTEST) tests/unit/moe

sanitize/%: $(VENV)/.installed-test
	$(SANITIZER) -m ptxgen.cli verify --all --device cuda --target $(*D)

clean:
	rm -rf build dist .mypy_cache .ruff_cache .pytest_cache .import_linter_cache

$(BIN)/python $(TORCH_VENV)/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ptxgen needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(@:%/bin/python=%)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) -e .
	@touch $@

# Bytecode is left to the first import, since the tests never import most of these packages' files.
$(VENV)/.installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) --no-compile -e '.[test]'
	@touch $@ $(VENV)/.installed

$(TORCH_VENV)/.installed-torch: pyproject.toml Makefile | $(TORCH_VENV)/bin/python
	$(TORCH_VENV)/bin/python $(INSTALL) --no-compile -e '.[test]' $(TORCH_PACKAGES)
	@touch $@
