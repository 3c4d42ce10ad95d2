# The tools of `./dev lint`. They are apart from environment.yml so that users need not fetch them.
name: fulmen-lint
channels:
  - conda-forge
dependencies:
  # clang-tidy takes its built-in headers from the clang package of the same version.
  - clang =22.1
  - clang-tools =22.1
  - llvm-openmp
  - shellcheck
  - ruff
  - mypy
