# Pretrain GPT-2 (124M parameters) on your text: data.path=FILE_OR_FOLDER
# The sizes are GPT-2's, and the optimizer's settings are those of the GPT-3 paper's smallest model.
# On 8 GPUs a step has 2^19 tokens, and the run 10 billion. On fewer, raise trainer.accumulate_grad_batches to match.

model:
  config:
    model_type: gpt2
    vocab_size: 50304  # The tokenizer's 50,257, rounded up to a multiple of 128, which GPUs multiply faster.
    n_positions: 1024
    n_embd: 768
    n_layer: 12
    n_head: 12
    # One pass over the data needs no dropout.
    attn_pdrop: 0.0
    embd_pdrop: 0.0
    resid_pdrop: 0.0

data:
  path: ???
  tokenizer: openai-community/gpt2
  sequence_length: 1024
  batch_size: 16
  validation_fraction: 0.001

optimizer:
  lr: 6e-4

scheduler:
  warmup_fraction: 0.0375

trainer:
  max_steps: 19000
  accumulate_grad_batches: 4
  validate_every_n_steps: 500

sample:
  prompt: The
