# Each target sets up what it needs in $(VENV). Python 3.11 or later is all that must be there,
# but for the three that take a program from conda-forge with micromamba.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PYTEST := -m pytest -q -n 2 --dist loadgroup
# The tests use timm's schedulers alone. Its dependency torchvision would not fit a CPU build of torch.
ADD_TIMM := -m pip install --quiet --no-compile --no-deps timm
CONDA := micromamba create --quiet --yes --override-channels --channel conda-forge

# Packages are installed without bytecode, since most of it is never used. The rest must be cached.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs bench test-gpu test-oldest test-newest test-seaweedfs bench-seaweedfs

demo: $(VENV)/.examples
	$(BIN)/python examples/digits.py

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py

# It needs a CUDA build of torch: make test-gpu VENV=.venv-gpu TORCH=torch
test-gpu: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m cuda

test-oldest test-newest: test-%: .venv-%/.ready
	.venv-$*/bin/python $(PYTEST)

test-seaweedfs: $(VENV)/.dev .venv-seaweedfs/bin/weed
	S3_SERVER=$(CURDIR)/.venv-seaweedfs/bin/weed $(BIN)/python -m pytest -q tests/checkpoints/storage/test_stores.py

bench-seaweedfs: $(VENV)/.dev .venv-seaweedfs/bin/weed
	S3_SERVER=$(CURDIR)/.venv-seaweedfs/bin/weed $(BIN)/python benchmarks/uploads.py

# The pip that comes with Python 3.11 is slow to resolve the extras.
$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$@ -m pip install --quiet --upgrade pip

# The stem is the name of an extra, and `dev` includes `docs` and `examples`.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile "$(TORCH)" --editable ".[$*]"
	$(if $(filter dev,$*),$(BIN)/python $(ADD_TIMM))
	touch $@ $(if $(filter dev,$*),$(VENV)/.docs $(VENV)/.examples)

# Every ">=" in pyproject.toml becomes an "==".
.venv-oldest/.ready: pyproject.toml
	$(CONDA) --prefix ./$(@D) python=3.11 pip pytorch-cpu=2.7
	grep -oE '"[a-z]+>=[0-9.]+"' $< | grep -v hatchling | tr -d '"' | sed 's/>=/==/' > $(@D)/floors.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint $(@D)/floors.txt --editable ".[dev]"
	$(@D)/bin/python $(ADD_TIMM)
	touch $@

.venv-newest/.ready: pyproject.toml
	$(CONDA) --prefix ./$(@D) python=3.13 pip pytorch-cpu
	$(@D)/bin/python -m pip install --quiet --no-compile --editable ".[dev]"
	$(@D)/bin/python $(ADD_TIMM)
	touch $@

.venv-seaweedfs/bin/weed:
	$(CONDA) --prefix ./.venv-seaweedfs seaweedfs
