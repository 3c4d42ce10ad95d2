# The outside programs that `./dev peers` has read what fulmen writes, and read pictures beside it.
# torchvision brings a PyTorch of its own, since it has no build for that of the benchmarks.
name: fulmen-peers
channels:
  - conda-forge
dependencies:
  - python =3.11
  - jsonschema
  - lightning =2.6
  - pillow
  - pytest
  - pyyaml
  - safetensors
  - tensorboard
  - torchvision =*=cpu*
  - setuptools <80 # TensorBoard still imports pkg_resources.
