# The tools of `./dev package`.
name: fulmen-package
channels:
  - conda-forge
dependencies:
  - rattler-build
  - bubblewrap
