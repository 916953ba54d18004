#!/bin/sh
# Replaces rdma-core and UCX with NVIDIA's, if the given folder has MLNX_OFED's archive or DOCA's
# repository package. Only user space: the kernel's drivers are the host's.
set -eu
export DEBIAN_FRONTEND=noninteractive

[ -n "$(ls -A "$1")" ] || exit 0
apt-get update
if [ -f "$1"/MLNX_OFED_LINUX-*.tgz ]; then
  apt-get install -y --no-install-recommends perl
  unpacked=$(mktemp -d)
  tar -xzf "$1"/MLNX_OFED_LINUX-*.tgz -C "$unpacked" --strip-components=1
  "$unpacked"/mlnxofedinstall --user-space-only --without-fw-update --basic --force
  apt-get install -y --no-install-recommends "$unpacked"/DEBS/ucx_*.deb
  rm -r "$unpacked"
elif [ -f "$1"/doca-host_*.deb ]; then
  apt-get install -y --no-install-recommends "$1"/doca-host_*.deb
  apt-get update
  apt-get install -y --no-install-recommends doca-ofed-userspace
else
  echo "The vendor folder must hold one MLNX_OFED_LINUX-*.tgz or one doca-host_*.deb." >&2
  exit 1
fi
# Either may have removed the system's Open MPI in favour of its own, which is on no path.
if ! command -v mpirun; then
  ln -s /usr/mpi/gcc/openmpi-*/bin/mpirun /usr/mpi/gcc/openmpi-*/bin/orted /usr/local/bin/
  mpirun --version
fi
rm -rf /var/lib/apt/lists/*
