PYTHON ?= python3
TORCH_CPU := $(shell grep '^torch==' constraints.txt)+cpu
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: install tools demo test test-optimum lint

install: .venv/installed

demo: install
	.venv/bin/python examples/demo.py

test: install tools
	.venv/bin/python -m pytest --numprocesses 3 --dist loadfile $(ARGS)

# optimum needs transformers 4.57, so it has an environment of its own.
test-optimum: .venv-optimum/installed tools
	.venv-optimum/bin/python -m pytest --numprocesses 2 --dist loadfile -m compat $(ARGS)

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports
	.venv/bin/mypy --strict onnxmill

# The S3 server for the tests.
tools:
	@if [ -x .tools/bin/weed ]; then :; \
	elif command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix "$(CURDIR)/.tools" --channel conda-forge seaweedfs; \
	else echo "There is no micromamba to install SeaweedFS, so the S3 tests use moto's server."; fi

.venv/installed: pyproject.toml constraints.txt
	$(call environment,constraints.txt,dev)

.venv-optimum/installed: pyproject.toml constraints-optimum.txt
	$(call environment,constraints-optimum.txt,dev$(comma)optimum)

# On Linux, PyPI's torch brings gigabytes of CUDA libraries. So look for a CPU build first: where
# pip is set to look, then in PyTorch's own index. Elsewhere PyPI's build has no CUDA.
comma := ,
define environment
	$(PYTHON) -m venv $(@D)
	@[ "$$(uname)" != Linux ] \
		|| $(@D)/bin/pip install --quiet --no-deps $(TORCH_CPU) 2>/dev/null \
		|| $(@D)/bin/pip install --quiet --no-deps $(TORCH_CPU) --retries 1 \
			--index-url https://download.pytorch.org/whl/cpu \
		|| echo "Found no CPU build of torch, so taking PyPI's larger one."
	$(@D)/bin/pip install --quiet --constraint $(1) --editable '.[$(2)]'
	@touch $@
endef
