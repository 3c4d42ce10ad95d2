# The run that wrote format_1.safetensors, on the data of reference/cases/fp32_sgd. Never write
# that file again: it stands for the checkpoints that users hold.
seed_everything: 1
trainer:
  precision: O2
  max_steps: 9
  accumulate_grad_batches: 2
  log_every_n_steps: 1
  callbacks:
    - AutoClip
    - { class_path: EarlyStopping, init_args: { monitor: val_loss } }
    - { class_path: ModelCheckpoint, init_args: { monitor: val_loss } }
amp: { growth_interval: 3 }
model: { class_path: Mlp, init_args: { sizes: [49, 4, 10] } }
data:
  class_path: TensorData
  init_args: { train: data.safetensors, val: data.safetensors, batch_size: 12, shuffle: true }
optimizer: { class_path: AdamW, init_args: { lr: 0.05 } }
lr_scheduler: { class_path: ReduceLROnPlateau, init_args: { monitor: val_loss } }
