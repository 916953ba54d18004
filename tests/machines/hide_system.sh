#!/bin/bash
# Runs a command as on a machine that has no compiler and none of the libraries that Shoal is built
# with. The mounts that hide them are private to this run.
set -euo pipefail

if [[ ${1:-} != --inside ]]; then
  as_root=(--map-root-user)
  ((EUID != 0)) || as_root=()
  exec unshare --mount "${as_root[@]}" "$0" --inside "$@"
fi
shift

libraries=$(/sbin/ldconfig -p | awk '/^\tlib(hwy|hwloc|udev|xxhash|uc[mpst]|g?omp)\./ { print $NF }')
compilers=$(type -aP cc c++ gcc g++ clang clang++ as ld cmake || true)
for file in $(realpath $libraries $compilers | sort --unique); do mount --bind /dev/null "$file"; done
exec "$@"
