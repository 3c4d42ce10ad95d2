seed_everything: 1
trainer:
  precision: 16-mixed
  max_epochs: 40
  gradient_clip_val: 1.0 # for the generator; the critic has a threshold of its own
  default_root_dir: ../runs/gan
model: Gan
data: Ring
