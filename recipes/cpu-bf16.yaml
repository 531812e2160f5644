# Pretrain a Llama of 6M parameters in bf16 on 2 CPU ranks. Nothing is downloaded.
# For your own text, add data.path=FILE_OR_FOLDER. On a server, set trainer.devices to a multiple of its sockets.
# bf16 is quicker than fp32 where the CPU has instructions for it, such as AMX. Elsewhere it only saves memory.

extends: quickstart

model:
  config:
    hidden_size: 256
    intermediate_size: 768
    num_hidden_layers: 7

data:
  sequence_length: 256

optimizer:
  lr: 2e-3

trainer:
  max_steps: 500
  accelerator: cpu
  devices: 2
  precision: bf16-mixed
