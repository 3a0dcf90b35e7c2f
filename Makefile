PYTHON ?= python3
BIN := .venv/bin

# Without cached bytecode, every process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test docs test-oldest

demo: .venv/installed
	$(BIN)/analognn train

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# Always from nothing, since Sphinx warns only of the pages that it reads again.
docs: .venv/installed-docs
	rm -rf build/docs
	$(BIN)/sphinx-build -M html . build/docs --conf-dir docs/site --fail-on-warning --quiet
	@echo "Open build/docs/html/index.html"

# The tests, with the lowest version of every dependency. It downloads that torch.
OLD_WARNINGS := -W ignore::DeprecationWarning -W ignore::FutureWarning -W ignore::ImportWarning
test-oldest: .venv-oldest/installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest -n 2 --dist loadfile $(OLD_WARNINGS) $(ARGS)

.venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	$(PYTHON) .ci/oldest.py > .venv-oldest/constraints.txt
	.venv-oldest/bin/pip install --quiet --no-compile --constraint .venv-oldest/constraints.txt --editable '.[dev]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# Compiling every module of every dependency takes minutes, and the tests import few of them.
.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@ .venv/installed

.venv/installed-docs: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[docs]'
	touch $@ .venv/installed
