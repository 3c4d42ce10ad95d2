# A recurrent language model on fulmen's own docs and source. For other text: --data.path FILE
# To see what the clip is for, pass --optimizer.lr 100: that trains, but diverges once you add
# --trainer.gradient_clip_val 0.
seed_everything: 1337
trainer:
  precision: 16-mixed
  max_steps: 600
  gradient_clip_val: 0.25
  val_check_interval: 200
  check_val_every_n_epoch: null
  log_every_n_steps: 10
  default_root_dir: ../runs/lstm
  callbacks:
    - class_path: PrintPrediction
model:
  class_path: Lstm
  init_args:
    embedding_size: 64
    hidden_size: 192
data:
  class_path: TextData
  init_args:
    path: ..
    # In parentheses, a pattern need not match anything.
    exclude: [(*build*), (*gpt2*), (run*), (version_*), (LICENSE), (*.csv), (*.json), (*.svg)]
    block_size: 64
    batch_size: 16
optimizer:
  class_path: SGD
  init_args:
    lr: 20
lr_scheduler:
  class_path: WarmupCosineLR
  interval: step
