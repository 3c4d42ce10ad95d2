# Tells a penguin's sex from its measurements; docs/tables.md has the steps.
# For a table of yours, pass --data.path and --data.target.
seed_everything: 1
trainer:
  max_epochs: 30
  log_every_n_steps: 5
  default_root_dir: ../runs/table
model:
  class_path: Mlp
  init_args:
    hidden_sizes: [64]
    metrics: [auroc, f1, confusion_matrix]
data:
  class_path: TableData
  init_args:
    path: ../inputs/penguins.csv
    target: sex
    val_fraction: 0.25
    batch_size: 32
optimizer:
  class_path: AdamW
  init_args:
    lr: 3.0e-3
