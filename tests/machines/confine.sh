#!/bin/bash
# Runs the C++ tests of a build folder as an ordinary user, with a /dev/shm of 1 MiB, a read-only
# home and 1,024 descriptors. The mounts are private to this run.
#
#   confine.sh FOLDER [CTEST OPTION...]
set -euo pipefail

if [[ ${1:-} != --inside ]]; then
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  if ((EUID == 0)); then
    chmod 777 "$scratch"
    enter=(unshare --mount)
    leave="setpriv --reuid=65534 --regid=65534 --clear-groups --no-new-privs"
  else
    enter=(unshare --mount --map-root-user)
    leave="unshare --map-user=$EUID --map-group=$(id -g)"
  fi
  "${enter[@]}" "$0" --inside "$scratch" "$leave" "$@"
  exit
fi
scratch=$2 leave=$3 build=$(realpath "$4")
shift 4

# That user may be unable to reach the checkout, so the tests are shown to them elsewhere.
cd "$scratch"
umask 022
mkdir build home
mount --bind -o ro "$build" build
sed "s|$build|$scratch/build|g" build/tests/CTestTestfile.cmake >CTestTestfile.cmake
mount -t tmpfs -o size=1M tmpfs /dev/shm
mount -t tmpfs -o ro tmpfs home
ulimit -n 1024

export HOME=$scratch/home LD_LIBRARY_PATH=$scratch/build
exec $leave bash -ec '
  echo "User $(id -u), $(ulimit -Hn) descriptors, /dev/shm of" $(df -h --output=size /dev/shm | tail -1)
  test "$(id -u)" != 0 -a ! -w "$HOME"
  exec ctest --output-on-failure --no-tests=error --label-exclude long "$@"' - "$@"
