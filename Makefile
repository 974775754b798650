# Every target sets up what it needs in .venv. Try: make run PROMPT="Why is the sky blue?" ARGS="--weights q4"

PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
# These come from the command line only: a shell may export the same names.
MODEL :=
ARGS :=
PROMPT := Explain in a short paragraph why the sky is blue.
override PROMPT := $(value PROMPT)
export PROMPT
export PATH := $(CURDIR)/.venv/bin:$(PATH)

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
NATIVE := CMakeLists.txt $(shell find kernels -type f -not -path 'kernels/tests/*')
CPP := $(shell find kernels -name '*.h' -o -name '*.cpp')

.PHONY: run serve bench test lint format

run: .venv/.built
	@$(BIN)/longstride run $(MODEL) -p "$$PROMPT" $(ARGS)

serve: .venv/.built
	@$(BIN)/longstride serve $(MODEL) $(ARGS)

bench: .venv/.built
	@$(BIN)/longstride bench $(MODEL) $(ARGS)

test: .venv/.built .venv/.tools
	kernels/tests/run
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/.built .venv/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/.tools
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CPP)

.venv/.made:
	$(if $(PYTHON),,$(error Longstride needs Python 3.11 or later: install it, or name it with PYTHON=))
	$(PYTHON) -m venv .venv
	@touch $@

.venv/.built: pyproject.toml $(NATIVE) | .venv/.made
	@echo "Building Longstride, which takes a minute or two..." >&2
	@$(INSTALL) --editable .
	@touch $@

.venv/.tools: requirements-dev.txt | .venv/.built
	$(INSTALL) --no-compile --requirement requirements-dev.txt
	@touch $@
