#!/usr/bin/env bash
# A part of `./dev package`: makes the archive, and trains models with it, as a user would from
# outside the checkout. Usage: package.sh BUILD_DIR TOOLCHAIN_DIR PLAIN_BUILD_DIR
set -euo pipefail
build=$1 toolchain=$2 plain=$3
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=tests/support/expect.sh
source "$root/tests/support/expect.sh"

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

echo "The build folder: init's project finds it, as after ./dev run init."
"$build/fulmen" init built | sed -n 's/^  //p' | head -n 2 >commands
expect written bash -e commands

echo "cmake --install: fulmen::amp alone, in a loop of one's own; and a plugin with every header."
expect Installing cmake --install "$build" --prefix installed
mkdir loop
cp "$root"/examples/{amp_loop,own_plugin}.cpp loop
(cd installed/include && find fulmen -name '*.h' ! -path 'fulmen/detail/*') |
  sed 's/.*/#include <&>/' >>loop/own_plugin.cpp
cat >loop/CMakeLists.txt <<'END'
cmake_minimum_required(VERSION 3.25)
project(loop LANGUAGES CXX)
find_package(fulmen 0.2 REQUIRED)
add_executable(loop amp_loop.cpp)
target_link_libraries(loop PRIVATE fulmen::amp)
add_executable(own_plugin own_plugin.cpp)
target_link_libraries(own_plugin PRIVATE fulmen::fulmen)
END
expect written cmake -S loop -B loop/build -DCMAKE_PREFIX_PATH="$outside/installed" \
  -DCMAKE_CXX_COMPILER="$toolchain/bin/c++"
expect Linking cmake --build loop/build
if readelf -d installed/lib*/libfulmen_amp.so | grep NEEDED |
  grep -vE 'lib(torch_cpu|torch_cuda|c10|c10_cuda|cudart|fmt|g?omp|stdc\+\+|gcc_s|pthread|dl|rt|m|c)\.so|ld-linux'; then
  echo "package.sh: fulmen::amp needs more than LibTorch and fmt." >&2
  exit 1
fi
expect 'loss 0\.00' loop/build/loop
expect 'step 100/100' loop/build/own_plugin fit --config "$root/examples/own_plugin.yaml" \
  --trainer.default_root_dir runs

echo "FetchContent, from a git URL, in a project that exports a library of its own."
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
cat >>fetched/CMakeLists.txt <<'END'
add_library(host STATIC main.cpp)
target_link_libraries(host PUBLIC fulmen::amp)
install(TARGETS host EXPORT host)
install(EXPORT host DESTINATION lib/cmake/host)
export(EXPORT host FILE host.cmake)
END
cd fetched
expect written cmake -B build -G Ninja -DCMAKE_PREFIX_PATH="$toolchain" \
  -DCMAKE_CXX_COMPILER="$toolchain/bin/c++"
if grep -q -e fulmen_tests -e fulmen_bench build/build.ninja; then
  echo "package.sh: FetchContent builds fulmen's tests." >&2
  exit 1
fi
# To build it would be to build the library once more.
expect 'libfulmen\.so' ninja -C build -t commands train
expect written cmake -S "$outside/source" -B amp -G Ninja -DFULMEN_TRAINER=OFF \
  -DCMAKE_PREFIX_PATH="$toolchain" -DCMAKE_CXX_COMPILER="$toolchain/bin/c++" \
  -DCMAKE_DISABLE_FIND_PACKAGE_{ICU,ZLIB,yaml-cpp,nlohmann_json}=ON

echo "A build that lacks the optional parts says how to get them."
refused() { ! "$@"; }
echo "a,b" >table.csv
expect FULMEN_TABLES=ON refused "$plain/fulmen" fit --model Mlp --data TableData --data.path table.csv \
  --data.target b
expect FULMEN_IMAGES=ON refused "$plain/fulmen" fit --model Mlp --data ImageFolderData --data.train .
echo "$archive works."
