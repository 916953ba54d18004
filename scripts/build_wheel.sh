#!/bin/bash
# Puts an sdist in dist/, and a wheel that is built from it and needs nothing but torch, glibc,
# GCC 16's C++ runtime and, across nodes, UCX. The argument is the folder that build_hwloc.sh filled.
set -euo pipefail
hwloc=$(realpath "$1")
work=$PWD/build/wheel
rm -rf dist "$work"
mkdir -p "$work"

build=(uv build --quiet --no-build-isolation --python "$PWD/.venv/bin/python")
"${build[@]}" --sdist --out-dir dist
tar --extract --file dist/*.tar.gz --one-top-level="$work/source" --strip-components=1

# The notices of all that is bundled or compiled in. The build packs each file named LICENSE*.
site=$(python -c "import sysconfig; print(sysconfig.get_path('platlib'))")
notice() { cp "$2" "$work/source/LICENSE.$1"; }
notice hwloc "$hwloc/COPYING"
notice hwy /usr/share/doc/libhwy-dev/copyright
notice pmix /usr/share/doc/libpmix-dev/copyright
notice pybind11 "$site"/pybind11-*.dist-info/licenses/LICENSE
notice torch "$site"/torch-*.dist-info/licenses/LICENSE
notice ucx /usr/share/doc/libucx-dev/copyright
notice xxhash /usr/share/doc/libxxhash-dev/copyright

"${build[@]}" --wheel --out-dir "$work" -C cmake.define.HWLOC_LIBRARY="$hwloc/libhwloc.a" \
  "$work/source"

# No manylinux tag allows GCC 16's symbols, and auditwheel refuses to repair a wheel that has them.
# So the tag stays linux, and Highway is bundled here, under a name that no other copy has.
wheel unpack --dest "$work/unpacked" "$work"/*.whl
package=$(echo "$work"/unpacked/*/shoal)
read -r soname path < <(ldd "$package/libshoal.so" | awk '/libhwy\./ { print $1, $3 }')
cp "$path" "$package/libshoal_hwy.so"
patchelf --set-soname libshoal_hwy.so "$package/libshoal_hwy.so"
patchelf --replace-needed "$soname" libshoal_hwy.so "$package/libshoal.so"

provided='^(lib(shoal.*|torch.*|c10|stdc\+\+|gcc_s|c|m|dl|rt|pthread)|ld-linux.*)\.so'
for library in "$package"/*.so; do
  patchelf --set-rpath '$ORIGIN' "$library"
  if others=$(patchelf --print-needed "$library" | grep -vE "$provided"); then
    echo "$library needs $others. Bundle that in $0, with its licence." >&2
    exit 1
  fi
done
wheel pack --dest-dir dist "$work"/unpacked/*
