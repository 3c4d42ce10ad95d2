seed_everything: 1
trainer:
  precision: 16-mixed # or bf16-mixed, or 32-true
  max_steps: 2000
  gradient_clip_val: 1.0
  enable_checkpointing: false
  enable_progress_bar: false
  logger: false
model: Surrogate
optimizer: { class_path: AdamW, init_args: { lr: 0.003 } }
