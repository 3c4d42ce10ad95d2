# The toolchain and libraries that ./dev builds with.
name: fulmen
channels:
  - conda-forge
dependencies:
  # LibTorch wants the libstdc++ that it was built with, so the compiler comes from here too.
  - cxx-compiler
  - cmake >=3.25
  - ninja
  - ccache
  - libtorch =2.14.*=cpu*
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
