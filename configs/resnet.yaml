# A small ResNet on Fashion-MNIST. Debian and Ubuntu have the data as dataset-fashion-mnist;
# elsewhere, download its four files and pass their folder as --data.path.
seed_everything: 1337
trainer:
  precision: 16-mixed
  max_epochs: 3
  gradient_clip_val: 2.0
  log_every_n_steps: 10
  default_root_dir: ../runs/resnet
model:
  class_path: ResNet
  init_args:
    depth: 8
    width: 16
data:
  class_path: IdxData
  init_args:
    path: /usr/share/datasets/fashion-mnist
    val_fraction: 0.05
    crop_padding: 1
    flip: true
    batch_size: 64
optimizer:
  class_path: SGD
  init_args:
    momentum: 0.9
    nesterov: true
    weight_decay: 2.0e-4
lr_scheduler:
  class_path: OneCycleLR
  init_args:
    max_lr: 0.15
    pct_start: 0.15
    anneal_strategy: linear
    cycle_momentum: false
  interval: step
