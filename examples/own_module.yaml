seed_everything: 1
trainer:
  precision: 16-mixed
  max_epochs: 40
  gradient_clip_val: 1.0
  default_root_dir: ../runs/own_module
model:
  class_path: Classifier
  init_args:
    width: 64
data:
  class_path: Spirals
