# A small GPT that learns from fulmen's own docs and source, in about two minutes on two cores.
# To learn from other text: --data.path FILE_OR_FOLDER
seed_everything: 1337
trainer:
  precision: 16-mixed # or bf16-mixed, or 32-true
  max_steps: 1600
  gradient_clip_val: 1.0
  val_check_interval: 200
  check_val_every_n_epoch: null
  log_every_n_steps: 10
  default_root_dir: ../runs/gpt
  callbacks:
    - class_path: PrintPrediction
model:
  class_path: Gpt
  init_args:
    n_layer: 3
    n_head: 4
    n_embd: 128
    block_size: 64
    activation: gelu
    temperature: 0.7
    top_k: 20
data:
  class_path: TextData
  init_args:
    path: ..
    # In parentheses, a pattern need not match anything.
    exclude: [(*build*), (*gpt2*), (run*), (version_*), (LICENSE), (*.csv), (*.json), (*.svg)]
    block_size: 64
    batch_size: 16
    prompts: ["namespace fulmen {\n"]
optimizer:
  class_path: AdamW
  init_args:
    lr: 3.0e-3
    betas: [0.9, 0.99]
    weight_decay: 0.1
lr_scheduler:
  class_path: WarmupCosineLR
  init_args:
    warmup_steps: 100
    eta_min: 3.0e-4
  interval: step
