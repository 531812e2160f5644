# A small Llama learns the English of Python's own documentation, a byte at a time. Nothing is downloaded.
# It runs on the GPU if there is one, and otherwise on 2 CPU ranks. docs/reference/recipes.md lists every key.

model:
  config:
    model_type: llama
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 2
    num_attention_heads: 4

data:
  path: builtin:python-docs
  sequence_length: 128
  batch_size: 8

optimizer:
  lr: 4e-3

trainer:
  max_steps: 300
  validate_every_n_steps: 100

sample:
  prompt: "The value of the "
  max_new_tokens: 110
