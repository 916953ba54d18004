#!/bin/bash
# Puts conda-forge's GCC 16 and CMake 4.4 in a folder, for a distribution whose own are older.
# It needs micromamba and no root.
#
#   install_toolchain.sh FOLDER && source FOLDER/activate
set -euo pipefail
folder=$(realpath --canonicalize-missing "${1:?Usage: $0 FOLDER}")
if ! command -v micromamba >/dev/null; then
  echo "$0 needs micromamba: see https://mamba.readthedocs.io" >&2
  exit 1
fi

machine=$(uname -m)
micromamba create --quiet --yes --prefix "$folder/conda" --override-channels --channel conda-forge \
  "gxx_impl_linux-${machine/x86_64/64}=16" "cmake>=4.4"

# Shoal builds against the system's libraries, which these compilers would not look for.
mkdir -p "$folder"/{bin,lib}
for names in cc:gcc gcc:gcc c++:g++ g++:g++; do
  printf '#!/bin/bash\nexec %q --sysroot=/ "$@"\n' \
    "$folder/conda/bin/$machine-conda-linux-gnu-${names#*:}" >"$folder/bin/${names%:*}"
  chmod +x "$folder/bin/${names%:*}"
done
ln --symbolic --force "$folder"/conda/bin/{cmake,ctest} "$folder/bin"

# A process has one C++ runtime, and torch would load the system's. These two stand apart, so that
# conda's other libraries do not replace the system's as well.
cp --dereference --remove-destination "$folder"/conda/lib/{libstdc++.so.6,libgcc_s.so.1} "$folder/lib"
cat >"$folder/activate" <<END
export PATH="$folder/bin:\$PATH" CXX="$folder/bin/g++"
export LD_LIBRARY_PATH="$folder/lib\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}"
END
echo "In each shell that builds or runs Shoal:  source $folder/activate"
