seed_everything: 1
trainer:
  precision: 16-mixed # or bf16-mixed, or 32-true
  max_epochs: 30
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  default_root_dir: runs
  callbacks:
    - class_path: SkipLargeSteps
      init_args:
        limit: 50
model:
  class_path: Regressor
  init_args:
    width: 64
data:
  class_path: Wave
optimizer:
  class_path: AdamW
  init_args:
    lr: 0.01
lr_scheduler:
  class_path: WarmupCosineLR
  init_args:
    warmup_steps: 20
  interval: step
