# An image for every kind of `shoal job`. docs/kubernetes.md describes its arguments.

ARG BASE=debian:12-slim

# `--build-context vendor=FOLDER` replaces this empty stage.
FROM scratch AS vendor

FROM mambaorg/micromamba:2 AS micromamba

FROM ${BASE} AS build
ENV DEBIAN_FRONTEND=noninteractive
RUN apt-get update && apt-get install -y --no-install-recommends binutils ca-certificates libc6-dev \
    libhwloc-dev libhwy-dev libpmix-dev libucx-dev libxxhash-dev ninja-build python3-dev python3-venv
# Few distributions have GCC 16 and CMake 4.4.
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY scripts/install_toolchain.sh /
RUN /install_toolchain.sh /opt/toolchain
COPY . /source
# Options for the installation of torch, such as the index of its CPU or ROCm build.
ARG TORCH_OPTIONS=""
RUN . /opt/toolchain/activate && python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir ${TORCH_OPTIONS} "torch==2.16.*" \
    && /opt/venv/bin/pip install --no-cache-dir pybind11 scikit-build-core \
    && /opt/venv/bin/pip install --no-cache-dir --no-build-isolation /source

FROM ${BASE}
# Highway has its version in its package's name, so its -dev stands for it.
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    ca-certificates ibverbs-providers ibverbs-utils libgomp1 libhwloc15 libhwy-dev libucx0 \
    openmpi-bin openssh-client openssh-server python3 \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=vendor,target=/vendor --mount=source=docker,target=/docker \
    sh /docker/vendor_rdma.sh /vendor
# For MPIJob v2beta1. The operator mounts a job's own key with modes that sshd would refuse, and
# cannot tell its launcher the workers' host keys.
RUN mkdir -p /run/sshd \
    && printf 'StrictModes no\nPasswordAuthentication no\n' > /etc/ssh/sshd_config.d/mpijob.conf \
    && printf 'Host *-worker-*\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n' \
        > /etc/ssh/ssh_config.d/mpijob.conf
# GCC 16's C++ runtime, ahead of the system's. A login by ssh would not see LD_LIBRARY_PATH.
COPY --from=build /opt/toolchain/lib /opt/toolchain/lib
RUN echo /opt/toolchain/lib > /etc/ld.so.conf.d/00-gcc-16.conf && ldconfig
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:${PATH}
WORKDIR /workspace
RUN python -c "import torch, shoal; shoal.init()"
