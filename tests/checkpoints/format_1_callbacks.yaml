# The run that wrote format_1_callbacks.safetensors, for the state of the callbacks that
# format_1.yaml lacks. Never write that file again either.
seed_everything: 1
trainer:
  max_epochs: 4
  max_steps: 5
  limit_train_batches: 3
  log_every_n_steps: 1
  callbacks:
    - { class_path: BackboneFinetuning, init_args: { backbone: layers.0, unfreeze_backbone_at_epoch: 1 } }
    - { class_path: EMAWeightAveraging, init_args: { decay: 0.5 } }
    - { class_path: StochasticWeightAveraging, init_args: { swa_lrs: 0.1, swa_epoch_start: 2 } }
    - SpikeDetection
    - ThroughputMonitor
    - Timer
model: { class_path: Mlp, init_args: { sizes: [49, 2, 10] } }
data: { class_path: TensorData, init_args: { train: data.safetensors, batch_size: 12 } }
optimizer: { class_path: SGD, init_args: { lr: 0.5 } }
