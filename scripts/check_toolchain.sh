#!/bin/bash
# Fails if the compiler or CMake is missing or too old, and says how to get both.
set -uo pipefail

refuse() {
  echo "$1 is missing or too old."
  cat "$(dirname "$0")/../cmake/getting_gcc.txt"
  exit 1
} >&2

# Clang uses some GCC's library, so the library's version is the one that counts.
release=$(${CXX:-c++} -x c++ -E -P -include cstddef - <<<_GLIBCXX_RELEASE 2>/dev/null | tail -n 1)
[[ $release =~ ^[0-9]+$ ]] && ((release >= 16)) || refuse "${CXX:-c++}"

version=$(cmake --version 2>/dev/null | grep -oP 'version \K[0-9.]+')
printf '4.4\n%s\n' "$version" | sort --version-sort --check=quiet || refuse cmake
