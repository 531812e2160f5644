# What together saved the most time on text: a length warm-up, token dropping, and no very short documents.
# docs/reference/performance.md has the measurements. Nothing is downloaded. For your own text, add data.path=FILE.
# The schedules count steps, so scale them with trainer.max_steps.

model:
  config:
    model_type: llama
    hidden_size: 64
    intermediate_size: 192
    num_hidden_layers: 4
    num_attention_heads: 2

data:
  path: builtin:python-docs
  sequence_length: 256
  # Short rows are cheap, so the best batch has several times the rows that it would have without the warm-up.
  batch_size: 8

optimizer:
  lr: 3e-3

trainer:
  max_steps: 340
  validate_every_n_steps: 170

# With data.packing=false, a shorter document's row would be mostly padding.
select:
  by_value:
    seqlen: [24, null]

# A step sees the starts of many sequences, and the rest of each is left out. So this suits text that is plentiful,
# and not chats, whose answers come last. Validation is at the full length.
sequence_length_warmup:
  schedule: {values: [64, 128, 256], until: [280, 330]}

# The two middle blocks see a quarter of the tokens, then half, and then all.
token_dropping:
  schedule: {values: [16, 32, 256], until: [180, 280]}

sample:
  prompt: "The value of the "
  max_new_tokens: 110
