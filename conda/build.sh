#!/usr/bin/env bash
# The recipe's script. It installs FULMEN_BUILD_DIR if that is set, and else builds first.
set -euo pipefail

build=${FULMEN_BUILD_DIR:-build}
if [[ $build == build ]]; then
  # shellcheck disable=SC2086 # The compiler's package gives several words.
  cmake -B build -G Ninja $CMAKE_ARGS -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH="$PREFIX" \
    -DFULMEN_TABLES=ON -DFULMEN_IMAGES=ON
  cmake --build build --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$CPU_COUNT}"
fi
cmake --install "$build" --prefix "$PREFIX"
rm "$PREFIX/lib/cmake/fulmen/built-with.txt"
"$PYTHON" -m pip install --no-deps --no-build-isolation .
