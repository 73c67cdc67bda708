PYTHON ?= python3
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
GPU_PYTHON ?= 3.12
GPU_MACHINE ?= x86_64
BIN := .venv/bin
# TensorRT-RTX builds engines with no GPU, but only on x86-64.
RTX := $(if $(filter x86_64,$(shell uname -m)),$(shell echo ,tensorrt-rtx))

.PHONY: demo test test-all test-real gpu-wheels test-gpu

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
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m 'not real and not gpu and not slow'

test-all: test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m 'slow and not gpu'

test-real: .venv/.dev
	$(BIN)/pytest -q -s -m real

# What a host with a CUDA build of torch, transformers and pytest still lacks. Carry wheels/ to one that is offline.
gpu-wheels:
	$(PYTHON) -m pip download -q --no-deps --only-binary=:all: --python-version $(GPU_PYTHON) \
		--platform manylinux2014_$(GPU_MACHINE) --platform manylinux_2_28_$(GPU_MACHINE) \
		-d wheels click msgspec platformdirs prompt_toolkit setuptools wcwidth

# Its environment sees the packages of $(PYTHON), even if that is a virtual one, so it installs only what is missing.
test-gpu:
	$(PYTHON) -m venv .venv-gpu || $(PYTHON) -m venv --without-pip .venv-gpu
	$(PYTHON) -c 'import site; print(*site.getsitepackages(), sep="\n")' \
		> "$$(.venv-gpu/bin/python -c 'import site; print(site.getsitepackages()[0])')/host.pth"
	.venv-gpu/bin/python -m pip install -q $(if $(wildcard wheels/*.whl),--no-index --find-links wheels) -e '.[test-gpu]'
	.venv-gpu/bin/python tools/test_gpu.py

.venv/.convert: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0 -e '.[convert]'
	touch $@

.venv/.dev: .venv/.convert
	$(BIN)/pip install -q -e '.[convert,serve,ship,dev$(RTX)]'
	touch $@
