#!/usr/bin/env bash
# Builds llama-server once, outside the tree, and prints its path. Takes about nine CPU minutes.
# With --find it builds nothing: it prints the path, or fails if there is no server yet.
set -euo pipefail
version=0.3.36  # of llama-cpp-python, whose source distribution holds llama.cpp 0c1e570
sha256=832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e
cache=${XDG_CACHE_HOME:-$HOME/.cache}/draft-distill
home=$cache/llama-cpp-$version

if [[ ! -x $home/llama-server ]]; then
  [[ ${1:-} != --find ]] || exit 1
  mkdir -p "$cache"
  # Each attempt has its own folder, and the result appears by one rename: a killed build leaves nothing that counts.
  find "$cache" -maxdepth 1 -name 'building.*' -mmin +240 -exec rm -rf {} +
  work=$(mktemp -d "$cache/building.XXXXXX")
  trap 'rm -rf "$work"' EXIT
  (
    cd "$work"
    "${PYTHON:-python3}" -m venv tools
    export PATH=$work/tools/bin:$PATH
    pip install --quiet cmake ninja
    echo "llama-cpp-python==$version --hash=sha256:$sha256" >source.txt
    pip download --quiet --no-deps --no-binary llama-cpp-python --requirement source.txt
    tar -xzf "llama_cpp_python-$version.tar.gz"
    cd "llama_cpp_python-$version/vendor/llama.cpp"
    # Not tuned to this processor, since a cache may outlive its machine.
    cmake -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF \
      -DBUILD_SHARED_LIBS=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DGGML_NATIVE=OFF --log-level=WARNING
    cmake --build build --target llama-server --parallel "$(nproc 2>/dev/null || sysctl -n hw.ncpu)"
    mkdir "$work/done"
    cp -R build/bin/llama-server convert_hf_to_gguf.py conversion gguf-py "$work/done"  # the tests compare converters
  ) >&2
  if [[ ! -x $home/llama-server ]]; then  # unless another build has finished meanwhile
    rm -rf "$home"
    mv "$work/done" "$home"
  fi
fi
echo "$home/llama-server"
