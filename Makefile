PYTHON ?= python3
BIN := .venv/bin
# Only the modules that are used get compiled, on first use, which saves a minute of installing.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench bench-decoders bench-entries bench-feeding bench-listing gpu

demo: .venv/.demo
	$(BIN)/s3stream demo $(FOLDER)

test: .venv/.test .tools/minio
	PATH="$$PATH:$(CURDIR)/.tools/minio/bin" $(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/.bench
	$(BIN)/python -m benchmarks.loading $(ARGS)

bench-decoders: .venv/.bench
	$(BIN)/python -m benchmarks.decoders $(ARGS)

bench-entries: .venv/.bench
	$(BIN)/python -m benchmarks.entries $(ARGS)

bench-feeding: .venv/.bench
	$(BIN)/python -m benchmarks.feeding $(ARGS)

bench-listing: .venv/.bench
	$(BIN)/python -m benchmarks.listing $(ARGS)

gpu: .venv/.test
	$(BIN)/python -c 'import torch; torch.cuda.init()'
	$(BIN)/pytest tests/test_on_device.py tests/test_prefetcher.py tests/test_transforms.py; \
	tests=$$?; $(BIN)/python -m benchmarks.gpu $(ARGS) && exit $$tests

$(BIN)/python:
	$(PYTHON) -m venv .venv

# What cannot share .venv gets an environment of its own, which falls back on .venv for everything else.
.tools/simd: PACKAGE := --no-deps --no-cache-dir --ignore-installed pillow-simd
.tools/simd: export CC := cc $(if $(filter x86_64,$(shell uname -m)),-mavx2)
.tools/mosaic: PACKAGE := mosaicml-streaming
.tools/simd .tools/mosaic: | $(BIN)/python
	$(BIN)/python -m venv $@.new
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	  > "$$($@.new/bin/python -c 'import site; print(site.getsitepackages()[0])')/fallback.pth"
	$@.new/bin/python -m pip install --quiet $(PACKAGE)
	mv $@.new $@

# .venv/.demo marks the extra `demo` as installed, and so on.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@

# The tests that need a real MinIO skip, and say so, where there is none and no conda client to get one.
CONDA := $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
.tools/minio:
	$(if $(CONDA),command -v minio || $(CONDA) create --quiet --yes --prefix $(CURDIR)/$@ --override-channels -c conda-forge minio-server)
