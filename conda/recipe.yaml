# rattler-build build --recipe conda/recipe.yaml --output-dir build/conda
package:
  name: fulmen
  version: 0.2.0

source:
  path: ..

build:
  script:
    file: build.sh
    env:
      FULMEN_BUILD_DIR: ${{ env.get("FULMEN_BUILD_DIR", default="") }}
  python:
    version_independent: true

requirements:
  build:
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - cmake
    - ninja
  host:
    - libtorch
    - fmt
    - icu
    - libarrow
    - libexif
    - libjpeg-turbo
    - libparquet
    - libpng
    - libwebp-base
    - nlohmann_json
    - pcre2
    - yaml-cpp
    - zlib
    - pip
    - python
    - setuptools >=77
  run:
    # LibTorch keeps no binary interface from one version to the next.
    - ${{ pin_compatible("libtorch", exact=True) }}
    # For the exporter.
    - python >=3.10
    - numpy
    - pytorch
    - pyyaml
    - safetensors
  run_exports:
    - ${{ pin_subpackage("fulmen", upper_bound="x.x") }}
  ignore_run_exports:
    from_package:
      - python

about:
  summary: A C++20 trainer for LibTorch, with PyTorch Lightning's hooks and config files
  license: Apache-2.0
  license_file: LICENSE
