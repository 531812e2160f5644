# Pretrain a Llama of 1.1B parameters on your text: data.path=FILE_OR_FOLDER
# The blocks are TinyLlama's. On 8 GPUs a step has 2^20 tokens, and the run 20 for each parameter.
# On fewer, raise trainer.accumulate_grad_batches to match. If memory is short, add speed.activation_checkpointing=true.

model:
  config:
    model_type: llama
    hidden_size: 2048
    intermediate_size: 5632
    num_hidden_layers: 22
    num_attention_heads: 32
    num_key_value_heads: 4
    max_position_embeddings: 2048
    rms_norm_eps: 1e-5
    tie_word_embeddings: true

data:
  path: ???
  tokenizer: HuggingFaceTB/SmolLM2-135M  # 49,152 tokens, and no licence to accept first.
  sequence_length: 2048
  batch_size: 4
  validation_fraction: 0.0005

optimizer:
  lr: 4e-4

scheduler:
  warmup_fraction: 0.05

trainer:
  max_steps: 21000
  accumulate_grad_batches: 16
  validate_every_n_steps: 500

sample:
  prompt: The
