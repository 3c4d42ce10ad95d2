# Tells whether a beam holds its load, with no code: fulmen fit --config table.yaml
# The rows are made up. For a table of yours, change path and target.
seed_everything: 1
trainer:
  precision: 16-mixed # or bf16-mixed, or 32-true
  max_epochs: 30
  log_every_n_steps: 5
  default_root_dir: runs/table
model:
  class_path: Mlp
  init_args:
    hidden_sizes: [64]
data:
  class_path: TableData
  init_args:
    path: beams.csv
    target: holds
    val_fraction: 0.2
    batch_size: 32
optimizer:
  class_path: AdamW
  init_args:
    lr: 0.01
