# Needs Python 3.11 or later; `test` needs g++ too. Each target makes its own environment, under .venvs/ and .tox/.
PYTHON ?= python3
DEMO := .venvs/demo
TOX := .venvs/tox
SOURCES := $(shell find core plugins -name '*.py' -o -name pyproject.toml) pyproject.toml constraints.txt

.PHONY: demo test test-extra clean

demo: $(DEMO)/installed
	$(DEMO)/bin/python examples/digits.py

test: $(TOX)/installed
	$(TOX)/bin/tox run $(TOX_ARGS)

# These need git, qemu-x86_64 on an x86-64 machine, and several GB of downloads.
test-extra: $(TOX)/installed
	$(TOX)/bin/tox run -e git-install,no-vnni,models

clean:
	rm -rf .venvs .tox digits.onnx

$(DEMO)/installed: $(SOURCES)
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/python -m pip install --constraint constraints.txt . ./plugins/standard scikit-learn
	touch $@

$(TOX)/installed:
	$(PYTHON) -m venv $(TOX)
	$(TOX)/bin/python -m pip install --quiet 'tox>=4.21'
	touch $@
