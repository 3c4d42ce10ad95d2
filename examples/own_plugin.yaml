seed_everything: 1
trainer:
  plugins: NormAmp
  max_steps: 100
  default_root_dir: ../runs/own_plugin
model:
  class_path: Gpt
  init_args: { n_layer: 1, n_embd: 32, block_size: 16 }
data:
  class_path: TextData
  init_args: { path: ../LICENSE, block_size: 16, batch_size: 8 }
