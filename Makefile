# Each target installs what it needs: system packages, .venv/ and Python packages.

PYTHON ?= python3
JOBS ?= $(shell nproc)
GPU_PYTHON ?= 3.12
GPU_TORCH ?= 2.11

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

.PHONY: help build build-tests demo test test-cpp test-python test-long test-gpu pack-gpu \
	build-hip bench lint format wheel
.DEFAULT_GOAL := build
# The builds are parallel inside, and several targets share build/python.
.NOTPARALLEL:

# An unpacked GPU pack is built already. Anywhere else, check before anything is downloaded.
IS_PACK := $(wildcard packages/shoal)
ifeq ($(IS_PACK)$(filter help,$(MAKECMDGOALS)),)
  CHOSEN_CXX := $(if $(filter-out default,$(origin CXX)),$(CXX))
  ifneq ($(shell PATH="$(PATH)" CXX="$(CHOSEN_CXX)" scripts/check_toolchain.sh && echo ok),ok)
    $(error Nothing was installed or built)
  endif
endif

APT_INSTALL := scripts/install_system_packages.sh
UV_INSTALL := .venv/bin/uv pip install --system-certs --python .venv/bin/python

BASE_PACKAGES := ninja-build libhwy-dev libpmix-dev libxxhash-dev libucx-dev libhwloc-dev \
	python3-venv python3-dev ca-certificates
TEST_PACKAGES := $(BASE_PACKAGES) libgtest-dev libgmock-dev
# Only root can make test hosts, so nobody else is asked for these.
HOST_PACKAGES := $(if $(filter 0,$(shell id -u)),iproute2 nftables)
SLURM_PACKAGES := slurmctld slurmd slurm-client

CXX_FILES = $(shell find include src bindings tests benchmarks examples -name '*.cpp' -o -name '*.h' \
	-o -name '*.cu' -o -name '*.cuh')

# $(call peers,NAME...): other projects' programs and libraries, which go in build/peers.
peers = $(1:%=build/peers/%/installed)

# $(call install_shoal,TESTS,BENCHMARKS): an incremental, editable build in build/python.
install_shoal = SKBUILD_CMAKE_DEFINE="SHOAL_BUILD_TORCH=ON;SHOAL_BUILD_TESTS=$(1);SHOAL_BUILD_BENCHMARKS=$(2)" \
	$(UV_INSTALL) --no-build-isolation --no-deps --reinstall-package shoal --editable .

# $(call build_preset,NAME) and $(call test_preset,NAME) take a preset of CMakePresets.json.
build_preset = cmake --preset $(1) && cmake --build --preset $(1)
test_preset = $(call build_preset,$(1)) && \
	$(if $(filter asan tsan,$(1)),$(FIXED_ADDRESSES)) ctest --preset $(1)
# Sanitizers can crash at start-up under the wide address randomisation of some kernels.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-13s%s\n", $$1, $$2 }' Makefile
	@echo; echo "SUITE is one of: $(SUITES)" | fold --spaces --width=100

build: .venv/installed-base ## Install Shoal in .venv/, for editing
	@$(APT_INSTALL) $(BASE_PACKAGES)
	@echo "Building Shoal. The first build takes a few minutes."
	$(call install_shoal,OFF,OFF)

# The benchmarks are built too, so that clang-tidy sees them.
build-tests: .venv/installed-test $(call peers,mpich) ## The same, with the C++ tests and benchmarks
	@$(APT_INSTALL) $(TEST_PACKAGES)
	@echo "Building Shoal and its tests. The first build takes a few minutes."
	$(call install_shoal,ON,ON)

demo: build ## Train a small GPT on two ranks
	.venv/bin/python -m shoal.demo $(ARGS)

# The Python tests leave much of the machine idle, so the sanitizers' builds run beside them.
test: lint $(call peers,openmpi) ## Lint, then the C++, Python and sanitizer tests, as CI does
	@$(APT_INSTALL) $(HOST_PACKAGES) spin
	ctest --output-on-failure --no-tests=error --test-dir build/python
	CMAKE_BUILD_PARALLEL_LEVEL=1 nice sh -c '$(call build_preset,asan) && $(call build_preset,tsan)' \
		>build/sanitizers.log 2>&1 & .venv/bin/pytest $(ARGS); status=$$?; wait; exit $$status
	$(call test_preset,asan)
	$(call test_preset,tsan)

test-cpp: $(if $(PRESET),,build-tests) ## The C++ tests, or with PRESET=asan or tsan under a sanitizer
	@$(APT_INSTALL) $(TEST_PACKAGES)
	$(if $(PRESET),$(call test_preset,$(PRESET)), \
		ctest --output-on-failure --no-tests=error --test-dir build/python) $(ARGS)

test-python: build-tests $(call peers,openmpi) ## The Python tests; ARGS goes to pytest
	@$(APT_INSTALL) $(HOST_PACKAGES) spin
	.venv/bin/pytest $(ARGS)

# The long suites of docs/testing.md. Each names what it needs made, and what it needs from apt. It
# runs the tests that are marked long(suite="NAME"), unless it has a command of its own.

SUITES := aarch64 clang cluster confined deepspeed docs float8 fuzz git-install kubernetes models \
	network own-torch paddle programs rdma soak spin torch-suite wheel
MARKED = -m 'long(suite="$(SUITE)")' --script-options="$(OPTIONS)" $(ARGS)

aarch64.needs := $(call peers,aarch64)
aarch64.apt := ninja-build clang-22 lld-22 qemu-user
aarch64.run = $(call test_preset,aarch64) $(ARGS)

clang.needs := .venv/installed-test $(call peers,mpich)
clang.apt := $(TEST_PACKAGES) clang-22
clang.run = $(call test_preset,clang) && .venv/bin/pytest tests/machines $(MARKED)

cluster.needs := build-tests $(call peers,openmpi openmpi4 intelmpi)
cluster.apt := $(HOST_PACKAGES) $(SLURM_PACKAGES)

confined.apt := $(TEST_PACKAGES)
confined.run = $(call test_preset,confined) $(ARGS)

deepspeed.needs := build-tests .venv/installed-bench
deepspeed.apt := $(HOST_PACKAGES)

docs.needs := build-tests $(call peers,openmpi)
docs.apt := $(HOST_PACKAGES) $(SLURM_PACKAGES)

float8.needs := build-tests

fuzz.needs := build-tests .venv/installed-fuzz
fuzz.apt := clang-22 libclang-rt-22-dev

git-install.needs := build-tests
git-install.apt := git

kubernetes.needs := build-tests $(call peers,kubernetes)
kubernetes.apt := $(HOST_PACKAGES)

models.needs := build-tests

# The ordinary tests of one node again, with each test's ranks dealt to several.
network.needs := build-tests
network.apt := $(HOST_PACKAGES)
network.run = RANKS_NODES=$(or $(NODES),2) .venv/bin/pytest tests/backend tests/optim \
	tests/checkpoint $(ARGS)

own-torch.needs := build-tests
own-torch.apt := $(HOST_PACKAGES) git

# This environment has no torch, without which the other folders cannot be collected.
paddle.needs := .venv/installed-uv $(call peers,mpich)
paddle.apt := $(BASE_PACKAGES) $(HOST_PACKAGES)
paddle.run = .venv/bin/uv venv --allow-existing --python .venv/bin/python build/paddle && \
	SHOAL_WITHOUT_TORCH=1 .venv/bin/uv pip install --system-certs --python build/paddle/bin/python \
		--reinstall-package shoal --group paddle . && \
	build/paddle/bin/pytest tests/with_paddle $(MARKED)

programs.needs := build-tests

rdma.apt := $(TEST_PACKAGES) qemu-system-x86 busybox-static cpio kmod iproute2 ibverbs-providers
rdma.run = $(call test_preset,rdma) $(ARGS)

soak.needs := build-tests
soak.apt := $(HOST_PACKAGES)

spin.needs := .venv/installed-test
spin.apt := spin
spin.run = .venv/bin/pytest tests/spin $(MARKED)

torch-suite.needs := build-tests

wheel.needs := build-tests wheel

test-long: $($(SUITE).needs) ## One of the suites that `make test` leaves out, named by SUITE=
	$(if $(filter $(SUITE),$(SUITES)),,$(error SUITE must be one of: $(SUITES)))
	@$(APT_INSTALL) $($(SUITE).apt)
	$(or $($(SUITE).run),.venv/bin/pytest $(MARKED))

test-gpu: $(if $(IS_PACK),,build-tests .venv/installed-gpu) ## Every GPU test and benchmark
	$(PYTHON) tests/gpu/run.py $(ARGS)

pack-gpu: $(call peers,hwloc openmpi mpich) ## Pack test-gpu for a host that has no network
	@$(APT_INSTALL) $(BASE_PACKAGES)
	scripts/pack_gpu.sh $(GPU_PYTHON) $(GPU_TORCH) build/peers

HIP_OBJECTS := $(patsubst src/kernels/%.cu,build/hip/%.o,$(wildcard src/kernels/*/*.cu))
build-hip: $(HIP_OBJECTS) ## Compile the GPU kernels for AMD's gfx908

bench: .venv/installed-bench $(call peers,openmpi mpich llama-cpp) ## Time Shoal beside its peers
	@$(APT_INSTALL) $(BASE_PACKAGES) $(HOST_PACKAGES)
	$(call install_shoal,OFF,ON)
	.venv/bin/python -m benchmarks $(ARGS)

# clang-tidy must be shown GCC 16's headers, and cannot read nvcc's command lines.
lint: build-tests .venv/installed-lint ## Check with clang-format, ruff, mypy and clang-tidy
	@$(APT_INSTALL) clang-format-22 clang-tidy-22
	@echo clang-format; clang-format-22 --dry-run --Werror $(CXX_FILES)
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy
	run-clang-tidy-22 -p build/python -j $(JOBS) -quiet -extra-arg=-fno-caret-diagnostics \
		-extra-arg=--gcc-install-dir="$$(dirname "$$($(CXX) -print-libgcc-file-name)")" \
		-extra-arg=-DHWY_COMPILE_ONLY_STATIC -extra-arg=-march=native '\.(cpp|cxx)$$'

format: .venv/installed-lint ## Lay out the C++ and Python sources
	@$(APT_INSTALL) clang-format-22
	@clang-format-22 -i $(CXX_FILES)
	.venv/bin/ruff check --select I --fix
	.venv/bin/ruff format

wheel: .venv/installed-wheel $(call peers,hwloc) ## Put an sdist and a wheel in dist/
	@$(APT_INSTALL) $(BASE_PACKAGES)
	scripts/build_wheel.sh build/peers/hwloc

# The files that the targets need.

.venv/installed-uv:
	@$(APT_INSTALL) $(BASE_PACKAGES)
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --upgrade uv
	@touch $@

.venv/installed-base: pyproject.toml | .venv/installed-uv
	.venv/bin/python scripts/build_requirements.py | \
		$(UV_INSTALL) --compile-bytecode -r - -r pyproject.toml --extra torch
	@touch $@

$(addprefix .venv/installed-,bench fuzz gpu lint test wheel): .venv/installed-%: .venv/installed-base
	$(UV_INSTALL) --compile-bytecode --group $*
	@touch $@

$(call peers,intelmpi mpich openmpi): build/peers/%/installed: pyproject.toml | .venv/installed-uv
	$(UV_INSTALL) --target $(@D) --group $*
	@touch $@

$(call peers,openmpi4): PACKAGES := openmpi=4.1
$(call peers,kubernetes): PACKAGES := etcd kubernetes-server kubernetes-client
$(call peers,openmpi4 kubernetes):
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels \
		--channel conda-forge $(PACKAGES)
	@touch $@

$(call peers,llama-cpp): | .venv/installed-bench
	scripts/build_llama_cpp.sh $(@D)
	@touch $@

$(call peers,hwloc):
	@$(APT_INSTALL) $(BASE_PACKAGES)
	scripts/build_hwloc.sh $(@D)
	@touch $@

# Debian's libraries for aarch64, and conda-forge's C++ library of GCC 16.
$(call peers,aarch64):
	scripts/make_sysroot.sh $(@D) arm64 libc6-dev libhwy-dev libpmix-dev libxxhash-dev libucx-dev \
		libhwloc-dev libgtest-dev libgmock-dev
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D)/gcc --platform linux-aarch64 \
		--override-channels --channel conda-forge libstdcxx=16 libstdcxx-devel_linux-aarch64=16 \
		libgcc-devel_linux-aarch64=16
	@touch $@

build/hip/%.o: src/kernels/%.cu $(wildcard src/kernels/*/*.h src/kernels/*/*.cuh)
	@$(APT_INSTALL) hipcc
	@mkdir -p $(@D)
	hipcc --offload-arch=gfx908 -std=c++20 -O2 -ffp-contract=off -Wall -Isrc -Iinclude -c $< -o $@
