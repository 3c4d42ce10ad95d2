# Tunes SmolLM2-135M with LoRA on a file of chats; docs/language-models.md has the steps.
# For chats of yours, pass --data.path, and --data.val or --data.val null.
seed_everything: 1
trainer:
  max_epochs: 1
  precision: bf16-mixed
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  save_frozen_weights: false
  default_root_dir: ../runs/lora
  callbacks:
    - class_path: Lora
      init_args:
        target_modules: all-linear
        r: 16
        lora_alpha: 32
    - PrintPrediction
model:
  class_path: Exported
  init_args:
    path: ../inputs/smollm2.pt2
    max_new_tokens: 60
data:
  class_path: ChatData
  init_args:
    path: ../inputs/chats_train.jsonl
    val: ../inputs/chats_val.jsonl
    tokenizer: ../inputs/smollm2
    batch_size: 8
optimizer:
  class_path: AdamW
  init_args:
    lr: 5.0e-4
lr_scheduler:
  class_path: OneCycleLR
  init_args:
    max_lr: 5.0e-4
