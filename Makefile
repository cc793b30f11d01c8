PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo quick test lint docs install backends lock

demo: install
	@exec $(BIN)/ulpwatch serve --demo $(ARGS)

# The tests that need no system package and start no server.
quick: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile tests/unit $(ARGS)

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: install docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build

install: .venv/installed

.venv/installed: pyproject.toml setup.py requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ulpwatch needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@

# The opencl, cuda and ggml extras. ggml is compiled here, which needs a C++ compiler.
backends: install
	$(BIN)/pip install --quiet --requirement requirements-backends.lock

lock:
	uv pip compile pyproject.toml --quiet --extra dev --extra postgres --extra redis --extra s3 --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --output-file requirements.lock
	uv pip compile pyproject.toml --quiet --extra cuda --extra ggml --extra opencl --constraint requirements.lock \
		--python-platform linux --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --output-file requirements-backends.lock
