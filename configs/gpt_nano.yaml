# nanoGPT's recipe for a CPU. It was made for Tiny Shakespeare, from Andrej Karpathy's char-rnn
# repository: pass that file as --data.path. Without it, this learns from fulmen's own docs and source.
seed_everything: 1337
trainer:
  precision: 32-true
  max_steps: 2000
  gradient_clip_val: 1.0
  val_check_interval: 250
  check_val_every_n_epoch: null
  log_every_n_steps: 10
  default_root_dir: ../runs/gpt_nano
  callbacks:
    - class_path: PrintPrediction
model:
  class_path: Gpt
  init_args:
    n_layer: 4
    n_head: 4
    n_embd: 128
    block_size: 64
    bias: false
    dropout: 0.0
    activation: gelu
data:
  class_path: TextData
  init_args:
    path: ..
    # In parentheses, a pattern need not match anything.
    exclude: [(*build*), (*gpt2*), (run*), (version_*), (LICENSE), (*.csv), (*.json), (*.svg)]
    block_size: 64
    batch_size: 12
optimizer:
  class_path: AdamW
  init_args:
    lr: 1.0e-3
    betas: [0.9, 0.99]
    weight_decay: 0.1
lr_scheduler:
  class_path: WarmupCosineLR
  init_args:
    warmup_steps: 100
    eta_min: 1.0e-4
  interval: step
