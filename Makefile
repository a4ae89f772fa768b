PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install
# Only the modules that are used get compiled, on first use, which saves a minute of installing.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-simulated-gpu test-azure test-cloud test-oldest test-simd test-ray test-install lint docs soak bench gpu

demo: $(VENV)/.demo
	$(BIN)/s3stream demo $(FOLDER)

test: $(VENV)/.test .tools/minio .tools/turbojpeg
	PATH="$$PATH:$(CURDIR)/.tools/minio/bin" $(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

GPU_TESTS = $(shell grep -rl --include='test_*.py' needs_gpu tests)
test-simulated-gpu: $(VENV)/.test
	$(BIN)/python -m pytest -p tests.support.simulated_cuda.plugin --numprocesses 2 --dist worksteal -m gpu $(GPU_TESTS) $(ARGS)

test-azure: $(VENV)/.test .tools/azurite
	PATH="$(CURDIR)/.tools/node/bin:$$PATH:$(CURDIR)/.tools/azurite/node_modules/.bin" $(BIN)/pytest tests/store/test_any_bucket.py tests/store/test_tokens.py -k azur $(ARGS)

# It writes below a new folder in URL, with your own credentials, and removes that folder.
test-cloud: $(VENV)/.test
	$(if $(URL),,$(error Name a bucket, as in: make test-cloud URL=s3://my-bucket/scratch/))
	$(BIN)/pytest tests/store/test_any_bucket.py --bucket "$$URL" $(ARGS)

# Each `name>=version` that a user can install is pinned to that version, under the oldest Python.
OLDEST = $(shell sed -n '/^dependencies/,/^masks/p' pyproject.toml | grep -oE '"[][A-Za-z0-9_-]+>=[0-9.]+' | sed 's/>=/==/; s/$$/"/')
test-oldest:
	$(MAKE) test VENV=.tools/oldest PYTHON=python3.10 PINS='$(OLDEST)'

test-simd: $(VENV)/.test .tools/simd
	.tools/simd/bin/python -m pytest --numprocesses 2 tests/images tests/transforms tests/dataset tests/cache/test_cache_pixels.py

test-ray: $(VENV)/.test-ray
	$(BIN)/pytest tests/examples/ray_examples.py $(ARGS)

test-install:
	set -e; away=$$(mktemp -d); trap 'rm -rf $$away' EXIT; \
	$(PYTHON) -m venv $$away; cd $$away; bin/pip wheel --quiet --no-deps '$(CURDIR)'; \
	for source in "file://$$away/$$(ls *.whl)" 'git+file://localhost$(CURDIR)'; do \
	  bin/pip install --quiet --no-compile "s3stream[demo] @ $$source"; bin/s3stream demo; bin/pip uninstall --yes s3stream; \
	done

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: $(VENV)/.test
	$(BIN)/mkdocs build

soak: $(VENV)/.test
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench: bench-loading

bench-loading bench-worker_cpu bench-decoders: .tools/turbojpeg
bench-loading bench-worker_cpu: .tools/dali
bench-ladder: .tools/simd
$(addprefix bench-,loading worker_cpu sweeps ladder patches archives verdicts listing decoders augmentation clouds concurrency detection records): bench-%: $(VENV)/.bench
	$(BIN)/python -m $(subst /,.,$(basename $(wildcard benchmarks/*/$*.py))) $(ARGS)

gpu: $(VENV)/.test .tools/dali
	$(BIN)/python -c 'import torch; torch.cuda.init()'
	$(BIN)/pytest -m gpu $(filter-out tests/simulated_gpu/%,$(GPU_TESTS)); \
	tests=$$?; .tools/dali/bin/python -m benchmarks.device.gpu $(ARGS) && exit $$tests

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# What cannot share .venv gets an environment of its own, which falls back on .venv for everything else.
.tools/simd: PACKAGE := --no-deps --no-cache-dir --ignore-installed pillow-simd
.tools/simd: export CC := cc $(if $(filter x86_64,$(shell uname -m)),-mavx2)
.tools/dali: PACKAGE := nvidia-dali-cuda130
.tools/simd .tools/dali: | $(BIN)/python
	$(BIN)/python -m venv $@.new
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	  > "$$($@.new/bin/python -c 'import site; print(site.getsitepackages()[0])')/fallback.pth"
	$@.new/bin/python -m pip install --quiet $(PACKAGE)
	mv $@.new $@

# .venv/.demo marks the extra `demo` as installed, and so on.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(INSTALL) --quiet --no-compile --editable '.[$*]' $(PINS)
	touch $@

CONDA := $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
# With --quiet, micromamba fails without a word. The later tries outlast a short outage of the channel.
conda_create = for pause in 0 10 30; do \
	  sleep $$pause; \
	  $(or $(CONDA),micromamba) create --yes --prefix $(CURDIR)/$(1) --override-channels -c conda-forge $(2) && exit; \
	  rm -rf $(1); \
	done; exit 1

# The tests that need a real MinIO skip, and say so, where there is none and no conda client to get one.
.tools/minio:
	$(if $(CONDA),command -v minio || ($(call conda_create,$@,minio-server)))

# The tests of partial decoding look for libturbojpeg here, and skip in the same way.
.tools/turbojpeg:
	$(if $(CONDA),$(call conda_create,$@,'libjpeg-turbo>=3'))

# Azurite needs Node.js 22, which comes from conda-forge if the machine has none that new.
.tools/azurite:
	node -e 'process.exit(+(parseInt(process.versions.node) < 22))' 2>/dev/null || \
	  ($(call conda_create,.tools/node,'nodejs>=22'))
	PATH="$(CURDIR)/.tools/node/bin:$$PATH" npm install --no-audit --no-fund --prefix $@.new azurite@3.37.0
	mv $@.new $@
