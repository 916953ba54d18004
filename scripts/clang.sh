#!/bin/sh
# Clang 22 on the C++ library of GCC 16, wherever that is. By itself it would take the system's.
exec clang++-22 --gcc-install-dir="$(dirname "$(${GXX:-g++} -print-libgcc-file-name)")" "$@"
