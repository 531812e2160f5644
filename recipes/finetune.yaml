# Fine-tune all of SmolLM2-135M-Instruct on chats, or prompts with responses: data.path=FILE
# Only the answers are in the loss. For another model, add model.pretrained=NAME, and for one without a chat template
# also data.chat_template=builtin:chatml.

model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  path: ???
  format: chat
  sequence_length: 2048
  batch_size: 2
  validation_fraction: 0.02

optimizer:
  lr: 1e-4  # For billions of parameters, take 1e-5 to 2e-5.
  betas: [0.9, 0.999]
  weight_decay: 0.0

scheduler:
  warmup_fraction: 0.03

trainer:
  max_epochs: 3
  accumulate_grad_batches: 4
  validate_every_n_steps: 100

sample:
  prompt: What can you help me with?
