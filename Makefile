# Every target makes the environment that it needs, with the versions in requirements.lock.
ifeq ($(OS),Windows_NT)
PYTHON ?= python
SCRIPTS := Scripts
else
PYTHON ?= python3
SCRIPTS := bin
endif
BIN := .venv/$(SCRIPTS)
INSTALL := -m pip install --quiet --disable-pip-version-check
COMPILE = $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate \
	--custom-compile-command "make lock" $(UPGRADE)

ifeq ($(shell uname -s),Linux)
PROVIDERS := .venv-openvino/ready .venv-openvino-plugin/ready .venv-webgpu/ready .venv-lavapipe/ready
PROVIDERS += .venv-tensorrt-rtx/ready
endif
ifeq ($(shell dpkg --print-architecture 2>/dev/null; . /etc/os-release 2>/dev/null && echo $$ID),amd64 debian)
PROVIDERS += .venv-migraphx/ready .venv-directml/ready
endif
JAVASCRIPT := examples/browser/node_modules/ready tests/javascript/node_modules/ready

.PHONY: demo test test-slow runtimes lint install lock docs

# Publishes SDXL's VAE (a 335 MB download) to ./registry. It needs no account.
demo: .venv/has-build
	$(BIN)/publish recipes/sdxl-vae.yaml --variant fp32-cpu --variant fp16-cuda --to registry
	$(BIN)/publisher list --from registry

test: .venv/has-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4

test-slow: runtimes
	$(BIN)/python -m pytest -m slow -n auto --maxprocesses 2

runtimes: .venv/has-dev .venv-consumers/ready .venv-intel/ready $(PROVIDERS) $(JAVASCRIPT)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/has-build

# Keeps the versions that still fit. For the newest: make lock UPGRADE=--upgrade
lock: .venv/pyvenv.cfg
	$(BIN)/python $(INSTALL) uv
	$(COMPILE) pyproject.toml --all-extras --output-file requirements.lock
	$(COMPILE) tests/consumers/requirements.in --output-file tests/consumers/requirements.lock
	$(COMPILE) tests/consumers/intel.in --excludes tests/consumers/intel-excluded.in \
		--output-file tests/consumers/intel.lock

docs: .venv/has-dev
	$(BIN)/python docs/write_cli_reference.py > docs/cli.md
	$(BIN)/publisher schema recipe > docs/recipe.schema.json
	$(BIN)/publisher schema registry > docs/registry.schema.json

.venv/pyvenv.cfg:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'Python 3.11 or newer is needed: make PYTHON=python3.12 ...')"
	$(PYTHON) -m venv .venv

.venv/has-build .venv/has-dev: .venv/has-%: .venv/pyvenv.cfg pyproject.toml requirements.lock
	$(BIN)/python $(INSTALL) --constraint requirements.lock --editable ".[$*]"
	@echo > $@

# optimum and the last diffusers with an ONNX pipeline cannot share an environment with this package.
.venv-consumers/ready: tests/consumers/requirements.in tests/consumers/requirements.lock
	$(PYTHON) -m venv .venv-consumers
	.venv-consumers/$(SCRIPTS)/python $(INSTALL) --requirement $< --constraint tests/consumers/requirements.lock
	@echo > $@

# optimum-intel needs older libraries too. It finds torch, and all else that fits its lock, in .venv.
SITE := import sysconfig; print(sysconfig.get_path('purelib'))
.venv-intel/ready: tests/consumers/intel.lock | .venv/has-dev
	$(PYTHON) -m venv --clear .venv-intel
	$(BIN)/python -c "$(SITE)" > "$$(.venv-intel/$(SCRIPTS)/python -c "$(SITE)")/shared.pth"
	.venv-intel/$(SCRIPTS)/python $(INSTALL) --no-deps --requirement $<
	@echo > $@

# These replace or extend onnxruntime, so the tests put each on the path only for its own builds.
.venv-openvino/ready: PACKAGE := onnxruntime-openvino==1.24.1
.venv-openvino-plugin/ready: PACKAGE := onnxruntime-ep-openvino==1.9.0
.venv-webgpu/ready: PACKAGE := onnxruntime-ep-webgpu==0.6.0
.venv-tensorrt-rtx/ready: PACKAGE := tensorrt-rtx-cu13-libs==1.7.1.116 tensorrt-rtx-cu13-bindings==1.7.1.116
.venv-openvino/ready .venv-openvino-plugin/ready .venv-webgpu/ready .venv-tensorrt-rtx/ready: | .venv/has-dev
	$(BIN)/python $(INSTALL) --no-deps --upgrade --target $(@D) $(PACKAGE)
	@echo > $@

# Vulkan on the CPU, for WebGPU. Debian 12's build is too old.
.venv-lavapipe/ready:
	micromamba create --quiet --yes --prefix ./$(@D) --channel conda-forge mesa-lavapipe libvulkan-loader
	@echo > $@

.venv-migraphx/ready .venv-directml/ready: .venv-%/ready: tests/providers/%/install.sh
	PYTHON=$(PYTHON) bash $< $(@D)
	@echo > $@

# onnxruntime-node's own script would fetch its CUDA provider.
$(JAVASCRIPT): %/node_modules/ready: %/package-lock.json
	npm ci --silent --ignore-scripts --prefix $*
	@echo > $@
