seed_everything: 1
trainer:
  precision: 16-mixed
  max_steps: 100
  log_every_n_steps: 1
  default_root_dir: ../runs/own_callback
  callbacks:
    - class_path: SkipSpikes
      init_args:
        factor: 1.2
model:
  class_path: Gpt
  init_args: { n_layer: 1, n_embd: 32, block_size: 16 }
data:
  class_path: TextData
  init_args: { path: ../LICENSE, block_size: 16, batch_size: 2 }
