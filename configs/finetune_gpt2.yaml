# Fine-tunes DistilGPT2. First download it (350 MB) to the folder beside this file:
#
#   pip install huggingface_hub
#   hf download distilbert/distilgpt2 config.json model.safetensors tokenizer.json \
#     tokenizer_config.json --local-dir configs/distilgpt2
#
# For a folder elsewhere, or another GPT-2, pass --model.pretrained and --data.tokenizer.
# Pass your text as --data.path. Without it, this learns from fulmen's manual.
seed_everything: 1
trainer:
  precision: 16-mixed
  max_steps: 60
  gradient_clip_val: 1.0
  val_check_interval: 20
  check_val_every_n_epoch: null
  limit_val_batches: 20
  log_every_n_steps: 1
  default_root_dir: ../runs/finetune_gpt2
  callbacks:
    - class_path: PrintPrediction
amp:
  init_scale: 4096 # A short run should not spend its first steps on finding a scale.
model:
  class_path: Gpt
  init_args:
    pretrained: distilgpt2
    max_new_tokens: 40
    top_k: 40
data:
  class_path: TextData
  init_args:
    path: ../docs
    exclude: [(*.svg)] # In parentheses, a pattern need not match anything.
    tokenizer: distilgpt2
    block_size: 128
    batch_size: 4
    prompts: ["The loss scale"]
optimizer:
  class_path: AdamW
  init_args:
    lr: 1.0e-4
    weight_decay: 0.01
lr_scheduler:
  class_path: WarmupCosineLR
  init_args:
    warmup_steps: 5
  interval: step
