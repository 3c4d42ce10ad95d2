# The compiler of `./dev fuzz`.
name: fulmen-fuzz
channels:
  - conda-forge
dependencies:
  - clangxx =22.1
  - compiler-rt =22.1
  - llvm-openmp
  - pillow # For the first pictures.
