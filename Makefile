# Each target sets up what it needs in a virtual environment inside this folder.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*.[ch] csrc/*.py)

# Set this to the path of a Python of your own if you have no micromamba.
export NEWEST_PYTHON ?= $(abspath .venv-conda)/bin/python
export PATH := $(BIN):$(PATH)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint reference wheel crash histories fuzz bench bench-peers clean
.PHONY: $(addprefix test-,install minimum newest lookalikes frameworks models distilgpt2)

demo: $(VENV)/.runtime
	$(BIN)/tffs demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites docs/reference.md from the docstrings.
reference: $(VENV)/.dev
	$(BIN)/python -m docs.build_reference

# One manylinux wheel in dist/, for every supported Python. It installs without a compiler.
wheel: $(VENV)/.wheel
	bash csrc/build_wheel.sh dist

# Installs from each of FROM (wheel, clone, sdist, git) outside the checkout, and tries the result.
FROM ?= wheel clone sdist git
test-install: $(VENV)/.dev wheel $(NEWEST_PYTHON)
	bash tests/install.sh $(FROM)

# The tests with each dependency at its declared minimum, and on the newest Python.
test-minimum test-newest: test-%: $(VENV)/.dev
	bash tests/versions.sh $* -n 2 --dist loadfile $(ARGS)
test-newest: $(NEWEST_PYTHON)

# Needs SeaweedFS and rclone, which `source .ci/servers` installs.
test-lookalikes: $(VENV)/.dev
	$(BIN)/pytest tests/plugins/s3/real_lookalikes.py $(ARGS)

test-frameworks: $(VENV)/.dev
	$(BIN)/pytest tests/frameworks $(ARGS)

# Judges each tool's output on generated Keras 3 and tf.Module models, for the seeds FIRST:STOP.
SEEDS ?= 0:300
test-models: $(VENV)/.dev
	TFFS_MODEL_SEEDS=$(SEEDS) $(BIN)/pytest tests/checkpoint/tools/test_generated_models.py $(ARGS)

# Kills and resumes the FSDP2 example with the real model, which it downloads from Hugging Face.
test-distilgpt2: $(VENV)/.dev
	TFFS_LANGUAGE_MODEL=distilbert/distilgpt2 $(BIN)/pytest --timeout 1800 \
		tests/frameworks/test_resuming_ranks.py -k gpt2 $(ARGS)

crash: $(VENV)/.dev
	$(BIN)/python -m tests.faults.crash $(ARGS)

histories: $(VENV)/.dev
	$(BIN)/python -m tests.faults.histories $(ARGS)

fuzz: $(VENV)/.dev
	$(INSTALL) atheris
	bash tests/fuzz/run.sh $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# Adds the heavy peers to later runs of `make bench`. The S3 clients get a folder of their own,
# which only their processes see, because botocore uses awscrt wherever it finds it.
bench-peers: $(VENV)/.dev
	$(BIN)/pip install --quiet boto3 humanize tenacity
	$(INSTALL) --target $(VENV)/peers --no-deps awscrt runai-model-streamer \
		runai-model-streamer-s3 s3torchconnector s3torchconnectorclient

clean:
	rm -rf $(VENV) .venv-conda .venv-minimum .venv-newest build dist *.egg-info
	find tffs plugins -name '*.so' -delete

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(abspath .venv-conda)/bin/python:
	micromamba create --quiet --yes --prefix $(abspath .venv-conda) \
		--override-channels --channel conda-forge python

$(VENV)/.wheel: pyproject.toml | $(BIN)/uv
	$(INSTALL) --group wheel
	touch $@

$(VENV)/.runtime: $(BUILD_INPUTS) | $(BIN)/uv
	$(INSTALL) --reinstall-package tffs --editable .
	touch $@

# PyTorch comes through pip, whose settings can choose a CPU build: PyPI's brings gigabytes of CUDA.
$(VENV)/.torch: | $(BIN)/uv
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/uv $(VENV)/.torch
	$(INSTALL) --reinstall-package tffs --editable '.[dev]'
	touch $@ $(VENV)/.runtime
