# PYTHON names the interpreter of a new .venv. By default launch/find_python.sh selects it.
FIND_PYTHON := bash launch/find_python.sh
BIN := .venv/bin

.PHONY: demo test lint check-wheel install

# pip would take minutes to byte-compile all of PyTorch. Python compiles only what is imported, and
# must be allowed to keep it.
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

demo: install
	@$(BIN)/python -m biat_tsc.demo runs/demo

test: .venv/test-installed .venv/browser
	@$(MAKE) --no-print-directory --jobs=2 lint check-wheel
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/test-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

check-wheel: .venv/test-installed
	$(BIN)/python -m tests.check_wheel

install: .venv/installed

# An existing .venv is replaced only if it has no pip, or a Python outside the supported range.
.venv/installed: pyproject.toml requirements.txt .python-version
	@{ test -x $(BIN)/pip && $(FIND_PYTHON) $(BIN)/python >/dev/null 2>&1; } \
	  || { python=$$($(FIND_PYTHON) $(PYTHON)) && "$$python" -m venv --clear .venv; }
	$(PIP_INSTALL) --requirement requirements.txt --editable .
	touch $@

# transformers requires tokenizers < 0.24. tests/check_wheel.py covers the latest release.
.venv/test-installed: .venv/installed
	grep -v '^tokenizers==' requirements.txt >.venv/test-requirements.txt
	$(PIP_INSTALL) --requirement .venv/test-requirements.txt --editable '.[test]'
	touch $@

# The labelling page is tested in Chromium: the machine's own, Debian's, or else Playwright's.
.venv/browser: .venv/test-installed
	command -v chromium || command -v chromium-browser || command -v google-chrome \
	  || { [ "$$(id -u)" = 0 ] && apt-get update -qq \
	    && apt-get install -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null; } \
	  || $(BIN)/playwright install chromium --only-shell
	touch $@
