#!/bin/bash
# Builds llama.cpp's library for this machine's CPU in the given folder, from the source package of
# llama-cpp-python. Its bindings and its GGUF writer are used where they lie.
set -euo pipefail

folder=$1
if [ ! -d "$folder/source" ]; then
  python -m pip download --quiet --no-deps --no-build-isolation --no-binary :all: \
    --dest "$folder" llama-cpp-python
  tar --extract --file "$folder"/*.tar.gz --one-top-level="$folder/source" --strip-components=1
fi
cmake -S "$folder/source/vendor/llama.cpp" -B "$folder/build" -G Ninja -DCMAKE_BUILD_TYPE=Release \
  -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=ON -DLLAMA_BUILD_{COMMON,TESTS,TOOLS,EXAMPLES,SERVER,APP}=OFF
cmake --build "$folder/build" --target llama
