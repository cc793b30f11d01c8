PYTHON ?= python3
BIN := .venv/bin
# mmasim compiles itself with the ninja that it installs.
export PATH := $(PATH):$(CURDIR)/$(BIN)
TORCH := torch==2.13.0 triton==3.7.1
PACKAGES := ulpwatch app workers migrations benchmarks tests
# pytest already has a process on each core, and BLAS threads would only spin beside them.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --maxprocesses 4 --dist loadfile

.PHONY: demo quick test gpu lint docs install backends oracles lock

demo: install
	@exec $(BIN)/ulpwatch serve --demo --demo-model $(ARGS)

# The tests that need no system package and start no server.
quick: install
	$(PYTEST) --numprocesses auto tests/unit $(ARGS)

# The tests start thousands of processes. A sandboxed one cannot save its bytecode, so that is done first.
# Many wait for servers, so one more process than cores keeps those busy.
test: install
	$(BIN)/python -m compileall -q $(PACKAGES)
	$(PYTEST) --numprocesses $$(($$(nproc) + 1)) --no-loadscope-reorder $(ARGS)

# The cuda extra comes second, since PyTorch's CUDA build brings an older NVRTC than the headers.
gpu: install
	$(BIN)/pip install --quiet $(TORCH) mmasim==2.1.1
	$(BIN)/pip install --quiet --constraint requirements-backends.lock --editable '.[cuda]'
	$(BIN)/python -m benchmarks.gpu $(ARGS)
	$(BIN)/pytest --quiet tests/slow/device

lint: install docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build

install: .venv/installed

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ulpwatch needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py requirements.lock | $(BIN)/python
	$(BIN)/pip install --quiet --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@

# The opencl, cuda and ggml extras. ggml is compiled here, which needs a C++ compiler.
backends: install
	$(BIN)/pip install --quiet --requirement requirements-backends.lock

# Implementations that we did not write, for the tests to compare with. They are large, so `make test` does without.
oracles: install
	$(BIN)/pip install --quiet $(TORCH) gfloat==0.5.2 mmasim==2.1.1 onnx==1.24.0 torchao==0.18.0

lock:
	uv pip compile pyproject.toml --quiet --extra dev --extra postgres --extra redis --extra s3 --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --output-file requirements.lock
	uv pip compile pyproject.toml --quiet --extra cuda --extra ggml --extra opencl --constraint requirements.lock \
		--python-platform linux --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --output-file requirements-backends.lock
