# Fine-tunes a pretrained ResNet-18 on a folder of pictures; docs/pictures.md has the steps.
# For pictures of yours, pass --data.train, --data.val and --model.num_classes.
seed_everything: 1
trainer:
  max_epochs: 3
  log_every_n_steps: 5
  default_root_dir: ../runs/pictures
model:
  class_path: ResNet
  init_args:
    depth: 18
    stem: imagenet
    in_channels: 3
    num_classes: 10
    metrics: [f1, confusion_matrix]
weights_path: ../inputs/resnet18/model.safetensors
weights_strict: false # The last layer is for ImageNet's 1,000 classes, so it starts afresh.
data:
  class_path: ImageFolderData
  init_args:
    train: ../inputs/clothes/train
    val: ../inputs/clothes/val
    size: 224
    scale: [0.5, 1.0]
    horizontal_flip: 0.5
    batch_size: 32
    num_workers: 2
optimizer:
  class_path: AdamW
  init_args:
    lr: 4.0e-3
lr_scheduler:
  class_path: OneCycleLR
  init_args:
    max_lr: 4.0e-3
  interval: step
