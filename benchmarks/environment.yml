# The peers of `./dev bench` and `./dev peers`.
# conda-forge's pytorch runs on the very LibTorch that fulmen is built with.
name: fulmen-peer
channels:
  - conda-forge
dependencies:
  - pytorch =2.14.*=cpu*
  - lightning =2.6
  - numpy
  - peft
  - pip
  - pytest
  - setuptools >=77
  - safetensors
  - transformers
