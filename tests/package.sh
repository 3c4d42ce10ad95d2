#!/usr/bin/env bash
# The body of `./dev package`: makes the archive, and trains models with it, as a user would from
# outside the checkout. Usage: package.sh BUILD_DIR TOOLCHAIN_DIR PLAIN_BUILD_DIR
set -euo pipefail
build=$1 toolchain=$2 plain=$3
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
cd "$outside"

# Runs a command, and shows its output only if it fails or lacks the pattern.
expect() {
  if "${@:2}" >"$outside/log" 2>&1 && grep -qE "$1" "$outside/log"; then return; fi
  cat "$outside/log" >&2
  echo "package.sh: expected '$1' from: ${*:2}" >&2
  exit 1
}
learns='step 960/960.*val_loss (0\.000|[0-9.]+e-)'

expect generated cpack --config "$build/CPackConfig.cmake" -B "$build"
archive=$(sed -n 's/.*package: \(.*\) generated.*/\1/p' log)
mkdir unpacked
tar -xzf "$archive" -C unpacked --strip-components=1
expect '^fulmen [0-9]' env -i unpacked/bin/fulmen --version
# As a whole word, since another folder's name may start with the checkout's.
if grep -rlwF "$root" unpacked/include unpacked/lib*/cmake; then
  echo "package.sh: those files point into the checkout." >&2
  exit 1
fi

echo "The archive: the commands that init prints, as they stand."
unpacked/bin/fulmen init "it's new" | sed -n 's/^  //p' >commands
expect "$learns" bash -e commands
# The manual's commands for that project.
# shellcheck disable=SC2016 # The backquote is Markdown's.
while read -r -a words; do
  (cd "it's new" && expect '.' "${words[@]}")
done < <(sed -n 's/^|.*| `\(build\/train [^>`]*\).*/\1/p' "$root/docs/getting-started.md")
sed -i 's/tanh()/sigmoid()/' "it's new/module.h"
SECONDS=0
expect 'Linking' cmake --build "it's new/build"
echo "  A change to the module rebuilt in $SECONDS s."

echo "The build folder: the same, as after ./dev run init."
"$build/fulmen" init built | sed -n 's/^  //p' >commands
expect "$learns" bash -e commands

echo "cmake --install: fulmen::amp alone, in a loop of one's own; and a plugin."
expect Installing cmake --install "$build" --prefix installed
mkdir loop
cp "$root"/examples/{amp_loop,own_plugin}.cpp loop
cat >loop/CMakeLists.txt <<'END'
cmake_minimum_required(VERSION 3.25)
project(loop LANGUAGES CXX)
find_package(fulmen 0.1 REQUIRED)
add_executable(loop amp_loop.cpp)
target_link_libraries(loop PRIVATE fulmen::amp)
add_executable(own_plugin own_plugin.cpp)
target_link_libraries(own_plugin PRIVATE fulmen::fulmen)
END
expect written cmake -S loop -B loop/build -DCMAKE_PREFIX_PATH="$outside/installed" \
  -DCMAKE_CXX_COMPILER="$toolchain/bin/c++"
expect Linking cmake --build loop/build
expect 'loss 0\.00' loop/build/loop
expect 'step 100/100' loop/build/own_plugin fit --config "$root/examples/own_plugin.yaml" \
  --trainer.default_root_dir runs

echo "FetchContent, from a git URL."
mkdir source
git -C "$root" ls-files -z --cached --others --exclude-standard |
  tar -C "$root" --null --ignore-failed-read -T - -cf - | tar -C source -xf -
git -C source init --quiet --initial-branch=main
git -C source add --all
git -C source -c user.name=test -c user.email=test@example.invalid commit --quiet --message=Snapshot
unpacked/bin/fulmen init fetched >/dev/null
sed -i "s|^find_package.*|include(FetchContent)\\
FetchContent_Declare(fulmen GIT_REPOSITORY file://$outside/source GIT_TAG main)\\
FetchContent_MakeAvailable(fulmen)|" fetched/CMakeLists.txt
cd fetched
expect written cmake -B build -G Ninja -DCMAKE_PREFIX_PATH="$toolchain" \
  -DCMAKE_CXX_COMPILER="$toolchain/bin/c++"
if grep -q -e fulmen_tests -e fulmen_bench build/build.ninja; then
  echo "package.sh: FetchContent builds fulmen's tests." >&2
  exit 1
fi
# The rest would be the library, built once more.
expect Building cmake --build build --target CMakeFiles/train.dir/main.cpp.o
expect 'libfulmen_cli\.a' ninja -C build -t commands train

echo "A build that lacks the optional parts says how to get them."
refused() { ! "$@"; }
echo "a,b" >table.csv
expect FULMEN_TABLES=ON refused "$plain/fulmen" fit --model Mlp --data TableData --data.path table.csv \
  --data.target b
expect FULMEN_IMAGES=ON refused "$plain/fulmen" fit --model Mlp --data ImageFolderData --data.train .
echo "$archive works."
