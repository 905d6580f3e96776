# Each target but gpu-wheels and gpu-check makes the virtual environment, installs into it and downloads what it needs.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=

BIN := .venv/bin
INSTALLED := .venv/.installed
RAY_INSTALLED := .venv/.installed-ray
PEERS_INSTALLED := .venv/.installed-peers
# Most tests wait for one process to start, and the tests of a file share their servers.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: help install install-cluster serve lint test test-default test-all test-versions test-clients test-cluster simulate soak bench-recovery bench-host bench-embeddings bench-images bench-lora bench-accuracy bench-starved bench-cluster gpu-wheels gpu-check

help:
	@echo 'make serve [MODEL=id-or-folder] [ARGS="--port 8001"]   serve a model'
	@echo 'make test                                              lint, and the default tests'
	@echo 'make test-all                                          lint, then the full matrix'
	@echo 'make test-versions [NEWEST_PYTHON=python3.15]          the wheel with the newest and the lowest versions'
	@echo 'make test-clients                                      as root: agent SDKs, Codex and Claude Code'
	@echo 'make test-cluster                                      as root: real Ray nodes and Redis'
	@echo 'make simulate                                          50,000 seeds of the simulation'
	@echo 'make soak [ARGS="--seconds 60 --ranks 2"]              ten minutes of bursts and faults'
	@echo 'make bench-recovery [ARGS="--cases kill"]              time detection and recovery'
	@echo 'make bench-host                                        time the host, with a worker that costs nothing'
	@echo 'make bench-embeddings [ARGS="--memory 1000000"]        compare with sentence-transformers and ONNX Runtime'
	@echo 'make bench-images [ARGS="--rounds 5"]                  compare the first token for an image with transformers'
	@echo 'make bench-lora [ARGS="--rank 64"]                     compare the throughput of adapters with the base model'
	@echo 'make bench-accuracy                                    check the benchmark client in real time'
	@echo 'make bench-starved                                     check that a starved worker is not taken for hung'
	@echo 'make bench-cluster [ARGS="--runs 5"]                   as root: time the loss of a Ray node'
	@echo 'make gpu-wheels [ARGS="--python-version 3.13"]         download into .whl what gpu-check needs offline'
	@echo 'make gpu-check [PYTHON=...] [ARGS="serve --rehearse"]  test and time a GPU, with no network'
	@echo 'make lint                                              ruff, mypy and import-linter'
	@echo 'make install [PYTHON=python3.12]                       only set up .venv'

install: $(INSTALLED)

# Without root, the tests that lack one of these say so.
install-cluster: $(RAY_INSTALLED)
	@missing=; \
	command -v redis-server >/dev/null || missing="$$missing redis-server"; \
	command -v ip >/dev/null || missing="$$missing iproute2"; \
	if [ -n "$$missing" ] && [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update && apt-get install -y --no-install-recommends $$missing; \
	fi

serve: $(INSTALLED)
	$(BIN)/llmkit serve "$(MODEL)" $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

# Side by side, since mypy alone would leave a core idle for a minute.
test: $(INSTALLED)
	$(MAKE) --no-print-directory --jobs 2 lint test-default

test-default: $(INSTALLED)
	$(PYTEST) -m "not full"

test-all: lint install-cluster
	$(PYTEST)

# It downloads PyTorch twice, which is several gigabytes.
test-versions: $(INSTALLED)
	$(BIN)/pytest tests/test_versions.py -m versions --verbose -rP

test-clients: install-cluster
	$(BIN)/pytest tests/clients -m clients --verbose -rP

# With this variable a test fails where it would be skipped. One cluster at a time fills two cores.
test-cluster: install-cluster
	LLMKIT_TEST_CLUSTER=1 $(BIN)/pytest tests/engine/executors tests/engine/kv/tiers

simulate: $(INSTALLED)
	LLMKIT_SEEDS=50000 $(BIN)/pytest tests/engine/test_simulation.py --timeout 0 --numprocesses auto --log-level CRITICAL

soak: $(INSTALLED)
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench-recovery: $(INSTALLED)
	$(BIN)/python -m benchmarks.recovery --model "$(MODEL)" $(ARGS)

bench-host: $(INSTALLED)
	$(BIN)/python -m benchmarks.host $(ARGS)

bench-embeddings: $(PEERS_INSTALLED)
	$(BIN)/python -m benchmarks.embeddings $(ARGS)

bench-images: $(INSTALLED)
	$(BIN)/python -m benchmarks.images $(ARGS)

bench-lora: $(INSTALLED)
	$(BIN)/python -m benchmarks.lora --model "$(MODEL)" $(ARGS)

bench-accuracy: $(INSTALLED)
	$(BIN)/python -m benchmarks.client_accuracy $(ARGS)

bench-starved: $(INSTALLED)
	$(BIN)/python -m benchmarks.starved_worker $(ARGS)

bench-cluster: install-cluster
	$(BIN)/python -m benchmarks.cluster --model "$(MODEL)" $(ARGS)

# These two install nothing: a GPU machine may have no network, and has a PyTorch of its own.
# They use PYTHON if it is given, and otherwise .venv if it is installed.
GPU_PYTHON = $(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(INSTALLED))),$(BIN)/python,$(PYTHON))

gpu-wheels:
	$(GPU_PYTHON) -m benchmarks.gpu_check.wheels $(ARGS)

gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check $(ARGS)

# pip is the last thing that venv makes, so an interrupted attempt is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'llmkit needs Python 3.11 or newer: name one, as in make PYTHON=python3.12' >&2; exit 1; }
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

$(PEERS_INSTALLED): $(INSTALLED)
	$(BIN)/python -m pip install --constraint constraints.txt sentence-transformers onnxruntime
	touch $@

$(RAY_INSTALLED): $(INSTALLED)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev,ray]'
	touch $@
