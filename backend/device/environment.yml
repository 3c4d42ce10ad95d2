# What ./dev builds with where it finds a GPU, and for `./dev cuda-build`.
name: fulmen-cuda
channels:
  - conda-forge
dependencies:
  - cxx-compiler
  - cmake >=3.25
  - ninja
  - ccache
  - libtorch =2.10.*=cuda130*
  - cuda-version =13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-nvtx-dev
  - libcublas-dev
  - libcusolver-dev
  - libcusparse-dev
  - nccl
  - yaml-cpp
  - fmt
  - nlohmann_json
  - zlib
  - icu
  - pcre2
  # For the components that a build may leave out: tables, then pictures.
  - libarrow
  - libparquet
  - libexif
  - libjpeg-turbo
  - libpng
  - libwebp-base
  - gtest
  - gmock
  - rapidcheck
  - python
