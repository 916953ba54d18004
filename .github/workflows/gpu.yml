name: GPU

# Not on pull requests: a fork's code must not reach a self-hosted runner.
on:
  workflow_dispatch:
  push:
    branches: ["**"]
    paths:
      - .github/workflows/gpu.yml
      - Makefile
      - CMakeLists.txt
      - cmake/**
      - pyproject.toml
      - scripts/gpu_host_packages.txt
      - scripts/install_toolchain.sh
      - scripts/pack_gpu.sh
      - src/kernels/**
      - src/training/**
      - bindings/gpu/**
      - bindings/torch/**
      - python/shoal/_compat/**
      - python/shoal/_devices.py
      - python/shoal/_gpu.py
      - python/shoal/_init.py
      - python/shoal/engine/**
      - python/shoal/float8/**
      - python/shoal/inference/_on_device.py
      - python/shoal/optim/**
      - tests/accelerator/**
      - tests/float8/**
      - tests/gpu/**
      - benchmarks/gpu/**

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  pack:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update && apt-get install -y --no-install-recommends bzip2 curl
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # The container's g++-13 stays, as nvcc's host compiler.
      - run: scripts/install_toolchain.sh /opt/toolchain
      - run: . /opt/toolchain/activate && make pack-gpu
      - uses: actions/upload-artifact@v4
        with:
          name: shoal-gpu
          path: dist/shoal-gpu.tar.gz

  test:
    needs: pack
    # Its python3 is 3.12 with torch 2.11, and its glibc is no older than the container's.
    runs-on: [self-hosted, linux, x64, h100]
    timeout-minutes: 15
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: shoal-gpu
      - run: rm -rf shoal-gpu && tar -xf shoal-gpu.tar.gz
      - run: make -C shoal-gpu test-gpu | tee -a "$GITHUB_STEP_SUMMARY"
