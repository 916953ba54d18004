#!/bin/bash
# Installs Shoal in one of the ways of docs/installing.md, into a new environment outside the
# checkout, and uses it there. `git` and `own-torch` take the last commit.
#
#   install.sh wheel
#   install.sh git
#   install.sh own-torch [VERSION|PYTHON [PYTEST ARGUMENT...]]
#   install.sh clang
set -euo pipefail
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
# ccache, if it is in use, then knows the sources that pip has copied.
export TMPDIR=$scratch CCACHE_BASEDIR=$scratch
PATH=$scratch/venv/bin:${PATH//"$checkout/.venv/bin:"/}

# uv links torch's gigabytes from its cache, where pip would copy them.
uv() { "$checkout/.venv/bin/uv" --quiet --system-certs "$@"; }
provide() { uv pip install --python "$scratch/venv/bin/python" "$@"; }
new_environment() { uv venv --seed --python "$checkout/.venv/bin/python" venv; }
pinned_torch=$(grep -oP '^torch = \["\K[^"]+' "$checkout/pyproject.toml")

# The arguments go before each command.
use() {
  "$@" python -m shoal.demo --steps 60
  "$@" shoal bench -n 2 -s 64,1MiB --seconds 0.02
  # Its status is 1 on a machine that has a problem, which is not ours.
  { "$@" shoal doctor --json || true; } | python -m json.tool >/dev/null
}

case $1 in
wheel)
  new_environment
  provide "$pinned_torch"
  hidden=$checkout/tests/machines/hide_system.sh
  "$hidden" pip install --quiet --only-binary :all: "$(echo "$checkout"/dist/*.whl)[torch]"
  use "$hidden"
  # With the system's UCX in sight again.
  SHOAL_SPLIT=2 shoal bench -n 2 -c all_reduce -s 1MiB --seconds 0.02
  provide mypy transformers
  cp "$checkout"/tests/machines/{typed_user,public_types}.py .
  export MYPY_CACHE_DIR=$checkout/build/mypy-of-wheel
  mypy --strict typed_user.py
  python public_types.py
  ;;
git)
  new_environment
  provide "$pinned_torch"
  pip install --quiet "shoal[torch] @ git+file://$checkout"
  use
  ;;
own-torch)
  torch=${2:-2.11} tests=("${@:3}")
  ((${#tests[@]})) ||
    tests=(tests/{backend,optim,checkpoint,engine,float8,inference} tests/launch/test_run.py)
  if [[ -x $torch ]]; then
    "$torch" -m venv --system-site-packages venv
  else
    new_environment
    provide "torch==$torch.*"
  fi
  before=$(pip show torch | grep ^Version)
  git clone --quiet "$checkout" source
  (cd source && pip install --quiet scikit-build-core pybind11 &&
    pip install --quiet --no-build-isolation .)
  [[ $(pip show torch | grep ^Version) == "$before" ]]
  use
  provide expecttest ml_dtypes psutil pytest transformers
  provide --no-deps accelerate torchao
  cd source
  pytest -q "${tests[@]}"
  ;;
clang)
  new_environment
  cd "$checkout"
  CXX=$checkout/scripts/clang.sh CXXFLAGS=-Werror uv build --wheel --no-build-isolation \
    --python .venv/bin/python -C build-dir=build/clang-wheel --out-dir "$scratch" \
    -C cmake.define.SHOAL_BUILD_BENCHMARKS=ON
  provide --group test "$(echo "$scratch"/*.whl)[torch]"
  # These use torch's threads, which belong to GCC's OpenMP library.
  pytest -q tests/backend/test_threads.py tests/inference/test_decoder.py
  ;;
*)
  exit 2
  ;;
esac
echo "Installed and used: $1"
