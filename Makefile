PYTHON ?= python3
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
BIN := .venv/bin

.PHONY: demo test test-real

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
	$(BIN)/pytest -q

test-real: .venv/.dev
	$(BIN)/pytest -q -m real

.venv/.convert: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0 -e '.[convert]'
	touch $@

.venv/.dev: .venv/.convert
	$(BIN)/pip install -q -e '.[convert,dev]'
	touch $@
