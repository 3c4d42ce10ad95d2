# shellcheck shell=bash
# For the checks of the packages, which work in a new folder outside the checkout.
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
cd "$outside" || exit

# Runs a command, and shows its output only if it fails or lacks the pattern.
expect() {
  if "${@:2}" >"$outside/log" 2>&1 && grep -qE "$1" "$outside/log"; then return; fi
  cat "$outside/log" >&2
  echo "$0: expected '$1' from: ${*:2}" >&2
  exit 1
}

# What the project of `fulmen init` prints when it has trained.
# shellcheck disable=SC2034
learns='step 960/960.*val_loss (0\.000|[0-9.]+e-)'
