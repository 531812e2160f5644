# From raw text to a trained model, with an analysis, a curriculum, a length warm-up and token dropping.
# The first run measures how rare each sequence's tokens are, and later runs reuse that. Nothing is downloaded.
# For your own text, add data.path=FILE. To see what a technique does, leave it out, as in curriculum=null.

model:
  config:
    model_type: llama
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 4
    num_attention_heads: 3

data:
  path: builtin:python-docs
  sequence_length: 256
  batch_size: 8

optimizer:
  lr: 4e-3

trainer:
  max_steps: 300
  validate_every_n_steps: 100

# Start with the third of the sequences whose tokens are the most common.
curriculum:
  by_percentile:
    vocab_rarity: {start: 33, end: 100, steps: 100}

# Validation is at the full length, so it looks poor until the warm-up is over.
sequence_length_warmup:
  schedule: {values: [64, 128, 256], until: [180, 270]}

# The two middle blocks see half of the tokens, until the last steps.
token_dropping:
  schedule: {values: [32, 64, 256], until: [180, 270]}

sample:
  prompt: "The value of the "
  max_new_tokens: 110
