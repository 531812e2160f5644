# Train LoRA adapters for SmolLM2-1.7B-Instruct on chats, or prompts with responses: data.path=FILE
# It needs peft. `speed export` merges the adapters into the model, or with --adapter writes them alone.

extends: finetune

model:
  pretrained: HuggingFaceTB/SmolLM2-1.7B-Instruct
  lora:
    r: 16
    lora_alpha: 32
    lora_dropout: 0.05
    target_modules: all-linear

optimizer:
  lr: 2e-4

speed:
  activation_checkpointing: true
  save_frozen: false  # Checkpoints hold only what is trained.
