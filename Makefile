# Each target installs what it needs: system packages, .venv/ and Python packages.

PYTHON ?= python3
JOBS ?= $(shell nproc)

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

UV_INSTALL := .venv/bin/uv pip install --system-certs --python .venv/bin/python
CTEST := ctest --output-on-failure --no-tests=error --test-dir

# Versions of clang-format disagree, and the sources follow version 14.
CLANG_FORMAT = clang-format-22
CXX_FILES = $(shell find include src bindings tests benchmarks examples -name '*.cpp' -o -name '*.h' \
	-o -name '*.cu' -o -name '*.cuh')

.PHONY: build demo test lint format test-cpp test-asan test-tsan test-python test-torch-suite \
	test-deepspeed test-float8 test-models soak test-spin fuzz \
	test-network test-rdma test-paddle test-cluster test-kubernetes bench build-tests \
	build-asan build-tsan
# The builds are parallel inside, and several targets share build/python.
.NOTPARALLEL:

# $(call install_shoal,TESTS,BENCHMARKS): an incremental, editable build in build/python.
install_shoal = SKBUILD_CMAKE_DEFINE="SHOAL_BUILD_TORCH=ON;SHOAL_BUILD_TESTS=$(1);SHOAL_BUILD_BENCHMARKS=$(2)" \
	$(UV_INSTALL) --no-build-isolation --no-deps --reinstall-package shoal --editable .

build: .venv/installed-base
	@echo "Building Shoal. The first build takes a few minutes."
	$(call install_shoal,OFF,OFF)

demo: build
	.venv/bin/python -m shoal.demo $(ARGS)

bench: .venv/installed-bench build/peers/openmpi/installed build/peers/mpich/installed \
		build/peers/llama-cpp/installed | system-hosts
	$(call install_shoal,OFF,ON)
	.venv/bin/python -m benchmarks $(ARGS)

# The Python tests leave much of the machine idle, so the sanitizers' builds run beside them.
# That line cannot name MAKE, or `make -n` would run it.
test: lint test-cpp build/peers/openmpi/installed | system-hosts system-spin
	nice make build-asan build-tsan JOBS=1 >build/sanitizers.log 2>&1 & \
		.venv/bin/pytest tests $(ARGS); status=$$?; wait; exit $$status
	$(MAKE) test-asan test-tsan

# The benchmarks are built too, so that clang-tidy sees them.
build-tests: .venv/installed-test build/peers/mpich/installed | system-gtest
	@echo "Building Shoal and its tests. The first build takes a few minutes."
	$(call install_shoal,ON,ON)

test-cpp: build-tests
	$(CTEST) build/python

build-asan: SANITIZERS := address,undefined
build-tsan: SANITIZERS := thread
# UCX patches mmap, which TSan has patched already.
test-tsan: export UCX_MEM_EVENTS := n
# Older sanitizers crash at start-up under the address randomisation of newer kernels.
test-asan test-tsan: FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)
# Instrumented kernels take minutes to compile for every instruction set, so they get this machine's
# best alone. test-cpp runs them on all.
build-asan build-tsan: build-%: | system-base system-gtest
	cmake -S . -B build/$* -G Ninja -DSHOAL_BUILD_TESTS=ON -DSHOAL_SANITIZE=$(SANITIZERS) \
		-DCMAKE_CXX_FLAGS_RELEASE="-O1 -march=native -DHWY_COMPILE_ONLY_STATIC -w"
	cmake --build build/$*
test-asan test-tsan: test-%: build-%
	$(FIXED_ADDRESSES) $(CTEST) build/$*

test-python: build-tests build/peers/openmpi/installed | system-hosts system-spin
	.venv/bin/pytest tests $(ARGS)

# The suites of one node again, with each test's ranks dealt to several.
test-network: NODES ?= 2
test-network: build-tests | system-hosts
	RANKS_NODES=$(NODES) .venv/bin/pytest tests/backend tests/optim tests/checkpoint $(ARGS)

# The C++ collectives over real verbs, on Soft-RoCE in an emulated machine.
test-rdma: | system-base system-gtest system-rdma
	cmake -S . -B build/rdma -G Ninja -DSHOAL_BUILD_TESTS=ON
	cmake --build build/rdma --target collectives_test rdma_test
	tests/rdma/guest.sh build/guest tests/rdma/suite.sh build/rdma/tests $(ARGS)

# One script on DeepSpeed and on Shoal. CONFIGS=FOLDER also tries each config there.
test-deepspeed: build .venv/installed-test .venv/installed-bench | system-hosts
	.venv/bin/pytest tests/engine/against_deepspeed.py $(ARGS)
	$(if $(CONFIGS),.venv/bin/python tests/engine/real_configs.py "$(CONFIGS)")

# Every float32 through each float8 type, against torch and ml_dtypes.
test-float8: build .venv/installed-test
	.venv/bin/python tests/float8/oracles.py $(ARGS)

# A wheel that is built without torch, in an environment that has PaddlePaddle and no torch.
test-paddle: build/peers/mpich/installed | system-hosts
	test -d build/paddle || .venv/bin/uv venv --python .venv/bin/python build/paddle
	SHOAL_WITHOUT_TORCH=1 .venv/bin/uv pip install --system-certs --python build/paddle/bin/python \
		--reinstall-package shoal --group paddle .
	build/paddle/bin/pytest tests/with_paddle $(ARGS)

# The demo under each real launcher, and the manifests' commands on test hosts.
test-cluster: build-tests $(foreach mpi,openmpi openmpi4 intelmpi,build/peers/$(mpi)/installed) \
		| system-hosts system-slurm
	.venv/bin/pytest tests/cluster/test_demo_launched.py tests/cluster/test_manifests_run.py $(ARGS)

# The manual's commands that start many ranks or build. test-python runs its other snippets.
.PHONY: test-docs
test-docs: build-tests build/peers/openmpi/installed | system-hosts system-slurm
	.venv/bin/pytest tests/docs/long_commands.py $(ARGS)

test-kubernetes: build .venv/installed-test build/peers/kubernetes/installed | system-hosts
	$(if $(CRDS),,$(error CRDS must name a folder of Kubeflow's CRDs: see docs/kubernetes.md))
	CRDS="$(CRDS)" .venv/bin/pytest tests/cluster/test_api_server.py $(ARGS)

# Inference of real models, which it downloads from the Hugging Face Hub.
test-models: build .venv/installed-test
	.venv/bin/pytest tests/inference/real_models.py -rP $(ARGS)

test-torch-suite: build .venv/installed-test
	.venv/bin/python tests/torch_suite/run.py $(ARGS)

soak: build-tests | system-hosts
	.venv/bin/python tests/soak/soak.py --jobs $(JOBS) $(ARGS)

test-spin: .venv/installed-test | system-spin
	.venv/bin/pytest tests/spin/test_models.py tests/spin/large_models.py $(ARGS)

fuzz: build .venv/installed-fuzz | system-fuzz
	CXX=clang++ cmake -S tests/fuzz -B build/fuzz -G Ninja
	cmake --build build/fuzz
	.venv/bin/python tests/fuzz/fuzz.py $(ARGS)

lint: build-tests .venv/installed-lint | system-format system-tidy
	@echo clang-format; $(CLANG_FORMAT) --dry-run --Werror $(CXX_FILES)
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy
	run-clang-tidy -p build/python -j $(JOBS) -quiet -extra-arg=-fno-caret-diagnostics \
		-extra-arg=-DHWY_COMPILE_ONLY_STATIC -extra-arg=-march=native

format: .venv/installed-lint | system-format
	@$(CLANG_FORMAT) -i $(CXX_FILES)
	.venv/bin/ruff check --select I --fix
	.venv/bin/ruff format

.PHONY: wheel test-wheel test-git-install test-own-torch test-aarch64 test-confined test-clang
include scripts/elsewhere.mk

# Set-up

system-base: PACKAGES := g++ cmake ninja-build libhwy-dev libpmix-dev libxxhash-dev libucx-dev \
	libhwloc-dev python3-venv python3-dev ca-certificates
system-gtest: PACKAGES := libgtest-dev libgmock-dev
system-format: PACKAGES := clang-format-22
system-tidy: PACKAGES := clang-tidy
system-rdma: PACKAGES := qemu-system-x86 busybox-static cpio kmod iproute2 ibverbs-providers
system-slurm: PACKAGES := slurmctld slurmd slurm-client
system-spin: PACKAGES := spin
system-fuzz: PACKAGES := clang libclang-rt-dev
# Only root can make test hosts, so nobody else is asked for these.
system-hosts: PACKAGES := $(if $(filter 0,$(shell id -u)),iproute2 nftables)
.PHONY: system-base system-gtest system-format system-tidy system-hosts system-rdma system-slurm
.PHONY: system-spin system-fuzz
system-spin system-fuzz \
system-base system-gtest system-format system-tidy system-hosts system-rdma system-slurm:
	@scripts/install_system_packages.sh $(PACKAGES)

.venv/bin/pip: | system-base
	$(PYTHON) -m venv .venv

.venv/installed-uv: | .venv/bin/pip
	.venv/bin/python -m pip install --quiet --upgrade uv tomli
	@touch $@

.venv/installed-base: pyproject.toml | .venv/installed-uv
	.venv/bin/python scripts/build_requirements.py | \
		$(UV_INSTALL) --compile-bytecode -r - -r pyproject.toml --extra torch
	@touch $@

.venv/installed-test .venv/installed-lint .venv/installed-bench .venv/installed-gpu \
		.venv/installed-fuzz: .venv/installed-%: .venv/installed-base
	$(UV_INSTALL) --compile-bytecode --group $*
	@touch $@

build/peers/llama-cpp/installed: | .venv/installed-bench
	scripts/build_llama_cpp.sh $(@D)
	@touch $@

build/peers/openmpi4/installed: PACKAGES := openmpi=4.1
build/peers/kubernetes/installed: PACKAGES := etcd kubernetes-server kubernetes-client
build/peers/openmpi4/installed build/peers/kubernetes/installed:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge $(PACKAGES)
	@touch $@

build/peers/%/installed: pyproject.toml | .venv/installed-uv
	$(UV_INSTALL) --target $(@D) --group $*
	@touch $@

# GPUs: see docs/accelerators.md.

GPU_PYTHON ?= 3.12
GPU_TORCH ?= 2.11
.PHONY: test-gpu pack-gpu build-hip

# In an unpacked pack there is nothing to install.
test-gpu: $(if $(wildcard packages/shoal),,build-tests .venv/installed-gpu)
	$(PYTHON) tests/gpu/run.py $(ARGS)

pack-gpu: $(foreach peer,hwloc openmpi mpich,build/peers/$(peer)/installed) | .venv/installed-uv system-base
	scripts/pack_gpu.sh $(GPU_PYTHON) $(GPU_TORCH) build/peers

build-hip: $(patsubst src/gpu/%.cu,build/hip/%.o,$(wildcard src/gpu/*.cu))
build/hip/%.o: src/gpu/%.cu $(wildcard src/gpu/*h src/kernels/*.h)
	@scripts/install_system_packages.sh hipcc
	@mkdir -p $(@D)
	hipcc --offload-arch=gfx908 -std=c++20 -O2 -ffp-contract=off -Wall -Isrc -Iinclude -c $< -o $@
