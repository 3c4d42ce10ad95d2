# The outside programs that `./dev peers` has read what fulmen writes.
name: fulmen-peers
channels:
  - conda-forge
dependencies:
  - python =3.12
  - jsonschema
  - pyyaml
  - tensorboard
  - setuptools <80 # TensorBoard still imports pkg_resources.
