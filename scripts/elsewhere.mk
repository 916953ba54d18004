# The wheel, and the checks of other machines, compilers and ways to install: docs/installing.md.

wheel: .venv/installed-wheel build/peers/hwloc/installed
	scripts/build_wheel.sh build/peers/hwloc

test-wheel: wheel
	tests/machines/install.sh wheel

test-git-install: .venv/installed-uv | system-base system-git
	tests/machines/install.sh git

# TORCH is a minor version, or a Python that has torch.
test-own-torch: TORCH ?= 2.11
test-own-torch: ARGS ?= tests/backend tests/optim tests/checkpoint tests/engine tests/float8 \
	tests/inference tests/launch/test_run.py
test-own-torch: .venv/installed-uv | system-base system-git system-hosts
	tests/machines/install.sh own-torch $(TORCH) $(ARGS)

# QEMU takes minutes to translate UCX in each of dozens of processes, and itself aborts when the
# child of a process with threads starts a thread.
test-aarch64: export GTEST_FILTER := -*SixteenNodes*:*OnManyNodes*:*ChildForkedWhileUcxRuns*
test-aarch64: build/peers/aarch64/installed | system-base system-aarch64
	cmake -S . -B build/aarch64 -G Ninja --toolchain cmake/aarch64.cmake -DSHOAL_BUILD_TESTS=ON \
		-DCMAKE_SYSROOT=$(CURDIR)/build/peers/aarch64 -DCMAKE_CXX_FLAGS=-Werror
	cmake --build build/aarch64
	$(CTEST) build/aarch64 $(ARGS)

test-confined: build-tests
	tests/machines/confine.sh build/python $(ARGS)

# The Python tests are those that use torch's threads.
test-clang: .venv/installed-base build/peers/mpich/installed | system-gtest system-clang
	CXX=clang++ CXXFLAGS=-Werror SKBUILD_CMAKE_DEFINE="SHOAL_BUILD_TESTS=ON;SHOAL_BUILD_BENCHMARKS=ON" \
		uv build --wheel --no-build-isolation -C build-dir=build/clang --out-dir build/clang/dist
	uv venv --quiet --clear --python .venv/bin/python build/clang/venv
	uv pip install --quiet --system-certs --python build/clang/venv/bin/python --group test \
		"$$(echo build/clang/dist/*.whl)[torch]"
	build/clang/venv/bin/pytest -q tests/backend/test_threads.py tests/inference/test_decoder.py
	$(CTEST) build/clang $(ARGS)

system-aarch64: PACKAGES := g++-aarch64-linux-gnu qemu-user
system-clang: PACKAGES := clang
system-git: PACKAGES := git
.PHONY: system-aarch64 system-clang system-git
system-aarch64 system-clang system-git:
	@scripts/install_system_packages.sh $(PACKAGES)

.venv/installed-wheel: .venv/installed-base
	$(UV_INSTALL) --group wheel
	@touch $@

build/peers/hwloc/installed: | system-base
	scripts/build_hwloc.sh $(@D)
	@touch $@

build/peers/aarch64/installed:
	scripts/make_sysroot.sh $(@D) arm64 libstdc++6 libhwy-dev libpmix-dev libxxhash-dev libucx-dev \
		libhwloc-dev libgtest-dev libgmock-dev
	@touch $@
