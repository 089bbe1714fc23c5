# The front door to the CMake build. Each target first installs what it lacks; see docs/development.md.
#
#   make            build/mach, build/mach-serve and libmach
#   make run        serve a small chat model; MODEL= and ARGS= choose another, and add flags
#   make test       the tests that need no model and no GPU
#   make test-gpu   the back ends' tests, on this machine's GPU
#   make test-all   those, and the ones that download a model, torch and other people's clients
#   make app        Mach Studio and the engine, as one file to download, or on a Mac as Mach Studio.app
#   make lint       every linter; `make format` fixes what can be fixed by a tool

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

export CMAKE_GENERATOR ?= Ninja
export MACH_BUILD := $(BUILD)

PYTEST := .venv/bin/pytest --quiet --numprocesses $(JOBS) --dist loadfile

.PHONY: all run app test test-heavy moltenvk test-vulkan test-gpu gpu-tests test-all lint format install clean configure
.NOTPARALLEL:

all: configure
	@cmake --build $(BUILD) --target mach mach-serve libmach

run: all
	$(BUILD)/mach serve "$(MODEL)" $(ARGS)

app: all
	@scripts/make-app $(BUILD)

test: configure .venv/has-test
	@cmake --build $(BUILD)
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
	$(PYTEST) -m "not heavy"

test-heavy: configure .venv/has-heavy
	@scripts/install-packages heavy
	@cmake --build $(BUILD)
	$(PYTEST) -m heavy

moltenvk:
	@scripts/install-packages molten

test-vulkan: moltenvk configure
	@cmake --build $(BUILD) --target vulkan_tests
	ctest --test-dir $(BUILD) --build-config Vulkan --label-regex vulkan --parallel 2 --output-on-failure --no-tests=error

# Where there is CUDA, a second build has only the code that consumer cards run, which any later GPU can compile.
test-gpu: gpu-tests
	scripts/test-gpu $(BUILD) $$([ -d $(BUILD)/tests/cuda ] && echo $(BUILD)-consumer)

gpu-tests: configure
	@cmake --build $(BUILD)
	@if [ -d $(BUILD)/tests/cuda ]; then \
		cmake -B $(BUILD)-consumer --log-level=WARNING $(CMAKE_FLAGS) -DMACH_ENGINE_ONLY=ON -DMACH_VULKAN=OFF \
			-DCMAKE_CUDA_ARCHITECTURES=80-virtual && cmake --build $(BUILD)-consumer; \
	fi

test-all: test test-heavy

lint: .venv/has-lint
	@scripts/install-packages build node vulkan
	@scripts/lint

format: .venv/has-lint
	@scripts/lint --fix

# zsh and fish leave the ~ in PREFIX=~/.local as it is.
install: all
	cmake --install $(BUILD) $(if $(PREFIX),--prefix "$(PREFIX:~/%=$(HOME)/%)")

clean:
	rm -rf build build-*/ .venv

configure:
	@scripts/install-packages build
	@scripts/install-packages vulkan || echo "Going on without the Vulkan back end, which alone needs those."
	@scripts/install-glslang || echo "Going on without cooperative matrices for Vulkan, which alone need that."
	@scripts/install-packages node || echo "Going on without Studio, which alone needs that."
	@cmake -B $(BUILD) --log-level=WARNING $(CMAKE_FLAGS)

.venv/bin/uv:
	@scripts/install-packages python
	python3 -m venv .venv
	.venv/bin/pip install --quiet uv

# Installs one of pyproject.toml's dependency groups.
.venv/has-%: pyproject.toml .venv/bin/uv
	.venv/bin/uv pip install --quiet --python .venv --group $*
	@touch $@
