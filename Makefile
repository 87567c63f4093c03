# Needs Python 3.11 or later; `test` needs g++ too. Each target makes its own environment, under .venvs/ and .tox/.
PYTHON ?= python3
DEMO := .venvs/demo
TOX := .venvs/tox
SOURCES := $(shell find core plugins -name '*.py' -o -name pyproject.toml) pyproject.toml constraints.txt

.PHONY: demo test test-tools test-all test-extra docs dist clean

demo: $(DEMO)/installed
	$(DEMO)/bin/python examples/digits.py

# Two at a time, so that one environment installs while another tests.
test: $(TOX)/installed
	$(TOX)/bin/tox run-parallel --parallel 2 --parallel-no-spinner $(TOX_ARGS)

# Adds the tests marked `long`, and the toolchains that read the files.
# It needs git, Verilator, llama.cpp, and qemu-x86_64 on an x86-64 machine.
test-tools: export NEEDS_LLAMA_CPP = 1
test-tools: test dist
	$(TOX)/bin/tox exec -e wheels -- pytest -n auto --maxprocesses=4 --dist=worksteal -m long $(CURDIR)/tests
	$(TOX)/bin/tox run-parallel --parallel 2 --parallel-no-spinner -e old-qonnx,finn,hls4ml,quark,no-vnni,git-install,alone

# Adds several GB of downloads.
test-all: test-tools
	$(TOX)/bin/tox run -e torch-oldest,torch-newest,models

test-extra: test-all

# The manual, in site/. The API reference imports the packages, which the lint environment has.
docs: $(TOX)/installed
	$(TOX)/bin/tox exec -e lint -- mkdocs build --strict

dist: $(TOX)/installed
	rm -rf dist
	for project in . $(dir $(shell find plugins -name pyproject.toml)); do \
		$(TOX)/bin/python -m build --outdir dist $$project || exit 1; \
	done

clean:
	rm -rf .venvs .tox dist site digits.onnx

$(DEMO)/installed: $(SOURCES)
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/python -m pip install --constraint constraints.txt '.[jit]' ./plugins/standard scikit-learn
	touch $@

$(TOX)/installed: Makefile
	$(PYTHON) -m venv $(TOX)
	$(TOX)/bin/python -m pip install --quiet 'tox>=4.21' build
	touch $@
