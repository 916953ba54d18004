#!/bin/bash
# pack_gpu.sh PYTHON TORCH PEERS: packs all that `make test-gpu` needs on a host that has that
# Python, that minor version of torch, CUDA and the packages of gpu_host_packages.txt. PEERS is the
# folder of hwloc and the MPI libraries.
set -euo pipefail

python=$1 torch=$2 peers=$(realpath "$3")
uv=("$PWD/.venv/bin/uv" --system-certs)
work=build/gpu
build=build/gpu-cmake
pack=$work/shoal-gpu
archive=dist/shoal-gpu.tar.gz
most_bytes=$((64 << 20))

# The build reads torch's headers and links to its libraries, but never imports it.
"${uv[@]}" venv --quiet --allow-existing --no-python-downloads --python "$python" $work/venv
install=("${uv[@]}" pip install --quiet --python $work/venv/bin/python)
"${install[@]}" --no-deps "torch==$torch.*"
"${install[@]}" scikit-build-core pybind11

rm -rf $pack
"${uv[@]}" build --wheel --clear --out-dir $work/wheel --no-build-isolation \
  --python $work/venv/bin/python -C build-dir=$build -C cmake.define.SHOAL_BUILD_CUDA=ON \
  -C cmake.define.SHOAL_BUILD_BENCHMARKS=ON -C cmake.define.HWLOC_LIBRARY="$peers/hwloc/libhwloc.a"
"${install[@]}" --target $pack/packages --link-mode copy --excludes scripts/gpu_host_packages.txt \
  --group gpu $work/wheel/*.whl

cp -r Makefile pyproject.toml scripts tests benchmarks $pack
mkdir -p $pack/{lib,build/peers,build/python/benchmarks}
cp -r "$peers"/{openmpi,mpich} $pack/build/peers
cp $build/benchmarks/against_* $pack/build/python/benchmarks

# The host may have no Highway, and a C++ runtime that is older than the compiler's.
ldd $build/libshoal.so | awk '/lib(hwy|stdc\+\+|gcc_s)\./ { print $1, $3 }' |
  while read -r name path; do strip --strip-unneeded -o "$pack/lib/$name" "$path"; done

mkdir -p dist
tar --create --gzip --file $archive --directory $work --exclude __pycache__ shoal-gpu
bytes=$(stat --format %s $archive)
echo "$archive has $((bytes >> 20)) MiB."
if ((bytes >= most_bytes)); then
  echo "It must have under $((most_bytes >> 20))." >&2
  exit 1
fi
