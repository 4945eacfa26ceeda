PYTHON ?= python3
VENV ?= .venv
# For trying another OpenTelemetry, such as PINS='opentelemetry-sdk==1.37.*'.
PINS ?=
BIN := $(VENV)/bin
# The demo needs no collector, so its records stay in the journal.
JOURNAL_ONLY := OTEL_LOGS_EXPORTER=none OTEL_TRACES_EXPORTER=none OTEL_SANDBOX_DIR=.demo

.PHONY: demo view test test-slow test-peers test-soak test-cgroups test-docker wheels lint format reference bench clean

demo: $(VENV)/.runtime
	@rm -rf .demo; ulimit -c 0; \
		$(JOURNAL_ONLY) $(BIN)/otel-sandbox run -- $(BIN)/python examples/demo.py >/dev/null 2>&1; \
		echo "The eval has crashed, with status $$?. This is what it left:"; echo
	$(BIN)/otel-sandbox summary .demo
	@echo
	$(BIN)/otel-sandbox show .demo --call decode_image

view: $(VENV)/.runtime
	@test -d .demo || $(MAKE) --no-print-directory demo
	$(BIN)/otel-sandbox view .demo

test: $(VENV)/.dev
	$(BIN)/pytest -q -n $$(nproc) --maxprocesses 4 --dist worksteal

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n 3 -m 'slow and not peer and not soak'

test-peers: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 -m peer

test-cgroups: $(VENV)/.dev
	$(BIN)/python -m tests.platforms.guest

test-docker: $(VENV)/.dev
	$(BIN)/python -m tests.containers.engine

test-soak: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 -m soak

wheels:
	$(PYTHON) .ci/wheels.py

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/import_circles.py

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

reference: $(VENV)/.dev
	$(BIN)/python -m tests.reference

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks

clean:
	rm -rf $(VENV) .demo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[view]'
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]' $(foreach pin,$(PINS),'$(pin)')
	@touch $@ $(VENV)/.runtime
