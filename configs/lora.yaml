# Tunes SmolLM2-135M with LoRA on prompts and their answers; docs/instruction-tuning.md has the steps.
# For pairs of yours, pass --data.path.
seed_everything: 1
trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  save_frozen_weights: false
  default_root_dir: ../runs/lora
  callbacks:
    - class_path: Lora
      init_args:
        target_modules: [q_proj, v_proj]
        r: 8
        lora_alpha: 16
model:
  class_path: Exported
  init_args:
    path: ../inputs/smollm2.pt2
data:
  class_path: PromptAnswerData
  init_args:
    path: ../inputs/pairs.jsonl
    tokenizer: ../inputs/smollm2
    # What the model's chat template makes of one message from the user.
    prompt_template: |
      <|im_start|>system
      You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>
      <|im_start|>user
      {prompt}<|im_end|>
      <|im_start|>assistant
    batch_size: 4
optimizer:
  class_path: AdamW
  init_args:
    lr: 2.0e-3
lr_scheduler:
  class_path: OneCycleLR
  init_args:
    max_lr: 2.0e-3
  interval: step
