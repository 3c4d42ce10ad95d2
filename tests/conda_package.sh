#!/usr/bin/env bash
# Installs the conda package in a fresh environment, and follows the README with it, while the
# checkout and the cache are out of reach. Usage: conda_package.sh CHANNEL INSTALLER BWRAP CACHE
set -euo pipefail
channel=$1 installer=$2 bwrap=$3 cache=$4
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=tests/support/expect.sh
source "$root/tests/support/expect.sh"
prefix=$outside/env

hidden=("$bwrap" --dev-bind / / --tmpfs "$root" --tmpfs "$cache")
if ! "${hidden[@]}" true; then
  echo "This machine cannot hide folders, so the checkout stays within reach."
  hidden=()
fi
as_user() { "${hidden[@]}" env -i HOME="$outside" PATH="$prefix/bin:/usr/bin:/bin" "$@"; }
# The README's blocks of one language.
blocks() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`\`\`/!p}" "$prefix/share/doc/fulmen/README.md"; }

SECONDS=0
"$installer" create --yes --quiet --prefix "$prefix" --override-channels -c "$channel" -c conda-forge fulmen >log
echo "The conda package: installed in $SECONDS s."
version=$(as_user python -c 'import fulmen, importlib.metadata as m; print(m.version("fulmen"))')
expect "^fulmen $version\$" as_user fulmen --version
expect . ls "$prefix"/conda-meta/fulmen-"$version"-*
if [[ -e $prefix/bin/c++ ]]; then
  echo "conda_package.sh: the package brings a compiler." >&2
  exit 1
fi

echo "The README's commands, with no compiler."
blocks sh | sed 's,^\./dev run,fulmen,; /^\.\/dev/d; /^micromamba/d' >readme.sh
expect 'val_acc (1|0\.9)' as_user bash -e readme.sh

echo "The commands that init prints: for its own project, and for the README's."
"$installer" install --yes --quiet --prefix "$prefix" --override-channels -c "$channel" -c conda-forge \
  cmake make cxx-compiler >log
as_user fulmen init project | sed -n 's/^  //p' >commands
expect "$learns" as_user bash -e commands
blocks cpp >project/main.cpp
blocks yaml >project/config.yaml
expect 'Results are in' as_user bash -e commands
echo "The conda package works."
