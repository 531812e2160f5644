# Teach SmolLM2-135M-Instruct your preferences, from prompts with a chosen and a rejected answer: data.path=FILE
# It trains LoRA adapters, and compares with the base without them. For your own fine-tune, export it and add
# model.pretrained=FOLDER. To train all weights, beside a frozen copy, add model.lora=null optimizer.lr=1e-6.

extends: finetune

model:
  lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

objective:
  name: dpo
  beta: 0.1

data:
  sequence_length: 1024

optimizer:
  lr: 1e-5

scheduler:
  warmup_fraction: 0.1

trainer:
  max_epochs: 1

speed:
  save_frozen: false  # Checkpoints hold only what is trained.
