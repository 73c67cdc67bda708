PYTHON ?= python3
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
BIN := .venv/bin
# TensorRT-RTX builds engines with no GPU, but only on x86-64.
RTX := $(if $(filter x86_64,$(shell uname -m)),$(shell echo ,tensorrt-rtx))

.PHONY: demo test test-real test-gpu

demo: granite-cpu/moeedge.json | .venv/.convert
	$(BIN)/moeedge run granite-cpu -p "Why is the sky blue?"

granite/moeedge.json: | .venv/.convert
	$(BIN)/moeedge quantize $(MODEL) --per-expert-awq -o granite

granite-cpu/moeedge.json: granite/moeedge.json
	$(BIN)/moeedge build granite --target cpu -o granite-cpu

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

test-real: .venv/.dev
	$(BIN)/pytest -q -m real

# Its own environment sees the system's packages, which is where JetPack keeps TensorRT.
test-gpu:
	$(PYTHON) -m venv --system-site-packages .venv-gpu
	.venv-gpu/bin/pip install -q torch==2.13.0 -e '.[convert,serve,dev$(RTX)]'
	.venv-gpu/bin/python benchmarks/gpu.py

.venv/.convert: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0 -e '.[convert]'
	touch $@

.venv/.dev: .venv/.convert
	$(BIN)/pip install -q -e '.[convert,serve,dev$(RTX)]'
	touch $@
