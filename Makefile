PYTHON ?= python3
VENV ?= .venv
ZOO_VENV ?= .venv-zoo
BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT_INSTALL := $(SUDO) apt-get update -qq && \
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends

# Two software GPUs, lavapipe and Chromium's SwiftShader, which differ in how they treat a kernel's mistakes.
# Chromium itself runs the browser's tests, which also need npm.
DRIVERS := mesa-vulkan-drivers libvulkan1 chromium-common chromium
DEMO_MODEL := hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx

.PHONY: demo test test-zoo lint drivers zoo

# Installs Ulpine with two runtimes, and checks a real model on both.
demo: $(VENV)/.demo
	$(BIN)/ulpine check $(DEMO_MODEL) --on onnxruntime --on openvino:cpu,precision=f32

# Installs everything, and runs the linters and the tests.
test: lint drivers llama
	$(BIN)/pytest -n 2

# The slow tests, on the zoo's models.
test-zoo: $(VENV)/.dev drivers zoo
	$(BIN)/pytest -m zoo

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

drivers:
	@if ! command -v apt-get >/dev/null; then \
		echo "Without apt, install a Vulkan driver yourself: the engine's tests need one."; \
	elif [ "$$(dpkg-query -W -f='$${Status}\n' $(DRIVERS) 2>/dev/null | grep -c ' installed$$')" != $(words $(DRIVERS)) ]; then \
		$(APT_INSTALL) $(DRIVERS); \
	fi
	@command -v npm >/dev/null || { $(APT_INSTALL) npm; }

# conda-forge's llama.cpp, for the tests of ggml. They pin this build, since they find its real faults.
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
.PHONY: llama test-burn
llama: $(VENV)/llama/bin/llama-cli
$(VENV)/llama/bin/llama-cli: | $(VENV)/pyvenv.cfg
	@test -n "$(CONDA)" || { echo "The tests of ggml need llama.cpp; install micromamba, mamba or conda."; exit 1; }
	$(CONDA) create --quiet --yes --prefix $(abspath $(VENV))/llama --override-channels -c conda-forge "llama.cpp=9222=cpu*"

# Builds Burn with cargo, which takes minutes the first time.
test-burn: $(VENV)/.dev
	$(BIN)/pytest -m burn

# Builds the benchmarks' models into the user's cache. PyTorch and its libraries get an environment of their own.
zoo: $(ZOO_VENV)/.zoo
	$(ZOO_VENV)/bin/python -m benchmarks.zoo

.PRECIOUS: %/pyvenv.cfg
%/pyvenv.cfg:
	@$(PYTHON) -c "import ensurepip" 2>/dev/null || { $(APT_INSTALL) python3-venv; }
	$(PYTHON) -m venv $*

$(VENV)/.demo: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(BIN)/python $(INSTALL) -c constraints.txt -e ".[onnxruntime,openvino]"
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(BIN)/python $(INSTALL) -c constraints.txt -e ".[onnxruntime,webgpu,openvino,browser,torch,ggml,dask,dev]"
	@touch $@

$(ZOO_VENV)/.zoo: benchmarks/zoo-requirements.txt | $(ZOO_VENV)/pyvenv.cfg
	$(ZOO_VENV)/bin/python $(INSTALL) -r $<
	@touch $@

# The audit's tests that compile with Inductor, which needs a C++ compiler.
.PHONY: test-inductor
test-inductor: $(VENV)/.dev
	$(BIN)/pytest -m inductor
